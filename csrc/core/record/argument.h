// What a caller puts in a slot.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/record/param.h"
#include "core/record/view.h"

namespace ferrule {

// An Argument owns nothing, so that a dispatch touches no reference count.
struct Argument {
  enum class Kind : uint8_t { Unbound, Memory, Same, Scalar, Param, Bytes };
  enum class Intent : uint8_t { Any, Read, Write };

  Kind kind = Kind::Unbound;
  Intent intent = Intent::Any;
  // The type that a Scalar or Param was given by the Binder's bind_u32, bind_i32 or bind_f32.
  std::optional<DType> bound_as = {};
  uint32_t same = 0;  // for Kind::Same, which is fr.Same: the other slot whose memory is bound here
  const View* view = nullptr;
  uint64_t offset = 0;  // bytes into the view
  const Expression* param = nullptr;
  std::span<const std::byte> bytes = {};
  Number scalar = {};

  static Argument of(const View& view) { return {.kind = Kind::Memory, .view = &view}; }
  static Argument of(Number scalar) { return {.kind = Kind::Scalar, .scalar = scalar}; }
  static Argument of(const Expression& param) { return {.kind = Kind::Param, .param = &param}; }
};

// Arguments by slot, with what they point to kept alive: a Binder's slots, a prebuilt argument
// table, or one indirect command's.
class ArgumentTable {
 public:
  // Slots past the last of `arguments` are unbound, up to `size`.
  explicit ArgumentTable(std::span<const Argument> arguments, size_t size = 0);

  void set(size_t slot, const Argument& argument);
  std::span<const Argument> arguments() const { return arguments_; }
  std::span<const Argument> first(size_t count) const { return arguments().first(count); }

 private:
  // Owns what one slot's Argument points to. Copies of a table share it, with copy-on-write.
  struct Storage {
    View view;
    Expression param;
    std::vector<std::byte> bytes;
  };

  Storage& unshared_storage(size_t slot);

  std::vector<Argument> arguments_;
  std::vector<std::shared_ptr<Storage>> storage_;
};

}  // namespace ferrule
