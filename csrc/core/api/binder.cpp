#include "core/api/binder.h"

namespace ferrule {
namespace {

size_t to_slot(const Number& slot, const char* what = "slot") {
  if (!slot.is_integer || slot.integer < 0 || slot.integer >= Wide(kMaxSlots)) {
    fail(Errc::Bind, what, " ", slot, " is out of range; it must be 0 to ", kMaxSlots - 1);
  }
  return size_t(slot.integer);
}

void check_view(const View& view, uint64_t device, size_t slot) {
  if (view.strides) {
    fail(Errc::Bind, "the tensor for slot ", slot, " is a strided view, and a slot holds only an ",
         "address; pass the view to cb.dispatch, or bind t.contiguous(), which is a copy of what "
         "committed work has written");
  }
  if (view.buffer->device == device) return;
  fail(Errc::Bind, "the tensor for slot ", slot,
       " belongs to another device; copy it to this one first");
}

std::span<const Argument> checked(const Device& device, std::span<const Argument> arguments) {
  device.check_usable();
  if (!arguments.empty()) to_slot(Number::of(Wide(arguments.size() - 1)));
  for (size_t slot = 0; slot < arguments.size(); ++slot) {
    const Argument& argument = arguments[slot];
    if (argument.kind == Argument::Kind::Bytes)
      check_constant(argument.bytes.size(), kMaxInlineBytes);
    if (!argument.view) continue;
    check_view(*argument.view, device.id(), slot);
    if (argument.offset > argument.view->nbytes) {
      fail(Errc::Bind, "offset ", argument.offset, " for slot ", slot, " is past the end of its ",
           argument.view->nbytes, " bytes");
    }
  }
  return arguments;
}

}  // namespace

PrebuiltTable::PrebuiltTable(const Device& owner, std::span<const Argument> arguments)
    : device(owner.id()), slots(checked(owner, arguments), kMaxSlots) {}

Binder::Binder(CommandBuffer& commands, std::optional<Barriers> mode)
    : commands_(commands), device_(commands.device()), recorder_(commands.open_scope(mode)) {}

void Binder::end(bool keep) {
  if (std::exchange(ended_, true)) return;
  commands_.close_scope(keep);
  own_ = ArgumentTable({}, kMaxSlots);
  adopted_.reset();
  constants_.clear();
}

void Binder::set_pipeline(const Pipeline& pipeline) {
  check_pipeline(pipeline, device_.id());
  pipeline_ = &pipeline;
}

// A prebuilt table is immutable, so the first bind after `adopt` copies the table.
void Binder::set(size_t slot, const Argument& argument) {
  if (adopted_) own_ = std::exchange(adopted_, nullptr)->slots;
  own_.set(slot, argument);
}

void Binder::bind(const View& view, const Number& slot_number, const Number& offset) {
  const size_t slot = to_slot(slot_number);
  check_view(view, device_.id(), slot);
  if (!offset.is_integer || offset.integer < 0 ||
      offset.integer >= std::max<Wide>(view.nbytes, 1)) {
    fail(Errc::Bind, "offset ", offset, " for slot ", slot,
         " is outside the buffer; it must be at ", "least 0, and below its ", view.nbytes,
         " bytes");
  }
  Argument argument = Argument::of(view);
  argument.offset = uint64_t(offset.integer);
  set(slot, argument);
}

void Binder::bind_scalar(Argument argument, DType dtype, const Number& slot_number) {
  const size_t slot = to_slot(slot_number);
  if (argument.kind == Argument::Kind::Scalar && !argument.scalar.encode(dtype)) {
    fail(Errc::Bind, argument.scalar, " for slot ", slot, " does not fit ", describe_range(dtype));
  }
  argument.bound_as = dtype;
  set(slot, argument);
}

const Span& Binder::keep_constant(std::span<const std::byte> bytes) {
  Span span = device_.workspace().arena.write(bytes, kMaxConstantBytes);
  const uint64_t end = span.address() + span.nbytes;
  return constants_.emplace_hint(constants_.end(), end, std::move(span))->second;
}

uint64_t Binder::materialize(std::span<const std::byte> bytes) {
  return keep_constant(bytes).address();
}

uint64_t Binder::bind_bytes(std::span<const std::byte> bytes, const Number& slot_number) {
  const size_t slot = to_slot(slot_number);
  const View view{keep_constant(bytes), {}, {}};
  set(slot, Argument::of(view));
  return view.address();
}

void Binder::bind_address(const Number& number, const Number& slot_number) {
  const size_t slot = to_slot(slot_number);
  const uint64_t address = number.encode(DType::U64).value_or(0);
  View view;
  if (const auto next = constants_.upper_bound(address);
      next != constants_.end() && next->second.address() <= address) {
    const Span& constant = next->second;
    const size_t skipped = address - constant.address();
    view = {{constant.buffer, constant.offset + skipped, constant.nbytes - skipped}, {}, {}};
  } else if (address != 0) {
    view = {device_.workspace().pool->resolve(address), {}, {}};
  }
  if (!view.buffer) {
    fail(Errc::Bind, "address ", number, " for slot ", slot,
         " is in no live buffer of this device ",
         "and no constant of this scope; keep the tensor alive, or use bind_tensor");
  }
  set(slot, Argument::of(view));
}

void Binder::bind_resource_id(const Number& id, const Number& slot_number) {
  const size_t slot = to_slot(slot_number);
  const View view = device_.native_tensors().find(id.encode(DType::U64).value_or(0));
  if (!view.buffer) {
    fail(Errc::Bind, "resource id ", id, " for slot ", slot,
         " is no live native tensor of this device; keep the tensor alive, or use bind_tensor");
  }
  set(slot, Argument::of(view));
}

void Binder::set_threadgroup_memory(const Number& index, const Number& nbytes) {
  const size_t slot = to_slot(index, "threadgroup memory index");
  const uint32_t limit = device_.info().limits.max_threadgroup_memory;
  if (!nbytes.is_integer || nbytes.integer < 0 || nbytes.integer > limit) {
    fail(Errc::Dispatch, "threadgroup memory ", slot, " is given ", nbytes,
         " bytes, and this device allows 0 to ", limit, "; use smaller tiles");
  }
  shared_[slot] = uint64_t(nbytes.integer);
}

bool Binder::adopt(std::shared_ptr<const PrebuiltTable> table) {
  if (table->device != device_.id()) {
    fail(Errc::Bind, "the argument table belongs to another device; build one on this device");
  }
  if (table == adopted_) return false;
  adopted_ = std::move(table);
  return true;
}

void Binder::dispatch(const Grid& grid, bool may_be_empty) {
  check();
  if (!pipeline_) fail(Errc::Dispatch, "no pipeline is set; call set_pipeline before dispatching");
  for (size_t axis = 0; axis < 3 && !may_be_empty; ++axis) {
    if ((grid.extents[axis] || grid.params[axis]) && (!grid.group || (*grid.group)[axis])) continue;
    fail(Errc::Dispatch, "kernel '", pipeline_->name, "': axis ", axis,
         " of the dispatch is 0, and ", "each extent must be 1 to ", kMaxExtent,
         "; dispatch_1d, _2d and _3d take an empty grid");
  }
  recorder_.dispatch(*pipeline_, slots().first(pipeline_->signature.parameters.size()), grid,
                     shared_);
}

void Binder::check_owner(const IndirectCommandBuffer& icb) const {
  if (&icb.device() == &device_) return;
  fail(Errc::Dispatch,
       "the indirect command buffer belongs to another device; build one on this device");
}

void Binder::execute(IndirectCommandBuffer& icb, const Number& start, const Number& count,
                     bool inherit) {
  check();
  check_owner(icb);
  const Inherited inherited{slots(), shared_};
  icb.execute(start, count, inherit ? &inherited : nullptr, recorder_);
}

void Binder::optimize(IndirectCommandBuffer& icb, const Number& start, const Number& count) {
  check_owner(icb);
  icb.optimize(start, count);
}

}  // namespace ferrule
