// Encoding in Metal's own style: a pipeline and 31 slots that keep their values between dispatches.
#pragma once

#include "core/api/command_buffer.h"
#include "core/api/icb.h"

namespace ferrule {

// Slots that were checked once and can be switched to in one call. Immutable.
struct PrebuiltTable {
  PrebuiltTable(const Device& device, std::span<const Argument> arguments);

  uint64_t device;
  ArgumentTable slots;
};

// One scope on a command buffer, for one thread at a time. The caller stops at the first failure,
// and then ends the scope without keeping it.
class Binder {
 public:
  Binder(CommandBuffer& commands, std::optional<Barriers> mode);
  ~Binder() { end(false); }
  Binder(const Binder&) = delete;

  void end(bool keep);
  // Throws unless the scope can take another call.
  void check() const {
    if (ended_) fail(Errc::State, "this Binder's scope has ended; open another");
    commands_.check_scope();
  }

  void set_pipeline(const Pipeline& pipeline);
  void bind(const View& view, const Number& slot, const Number& offset);
  void bind_scalar(Argument scalar_or_param, DType dtype, const Number& slot);
  // Both copy `bytes` into the arena, and return the copy's address, which lasts for the scope.
  uint64_t bind_bytes(std::span<const std::byte> bytes, const Number& slot);
  uint64_t materialize(std::span<const std::byte> bytes);
  void bind_address(const Number& address, const Number& slot);
  void bind_resource_id(const Number& id, const Number& slot);
  void set_threadgroup_memory(const Number& index, const Number& nbytes);

  // Makes later dispatches take their slots from `table`. Returns false if they already do.
  bool adopt(std::shared_ptr<const PrebuiltTable> table);

  // `may_be_empty` is false where an extent of zero is a mistake.
  void dispatch(const Grid& grid, bool may_be_empty);
  void barrier() {
    check();
    recorder_.add_barrier();
  }
  void execute(IndirectCommandBuffer& icb, const Number& start, const Number& count, bool inherit);
  void optimize(IndirectCommandBuffer& icb, const Number& start, const Number& count);

 private:
  const ArgumentTable& slots() const { return adopted_ ? adopted_->slots : own_; }
  void set(size_t slot, const Argument& argument);
  const Span& keep_constant(std::span<const std::byte> bytes);
  void check_owner(const IndirectCommandBuffer& icb) const;

  CommandBuffer& commands_;
  Device& device_;
  Recorder& recorder_;
  bool ended_ = false;
  const Pipeline* pipeline_ = nullptr;
  ArgumentTable own_{{}, kMaxSlots};
  std::shared_ptr<const PrebuiltTable> adopted_;
  std::array<uint64_t, kMaxSlots> shared_ = {};
  std::map<uint64_t, Span> constants_;  // by the address of their end
};

}  // namespace ferrule
