// What a caller puts in a slot.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/record/param.h"
#include "core/seam/memory.h"

namespace ferrule {

// A tensor, or raw bytes if it has no dtype.
struct View : Span {
  std::optional<DType> dtype;
  std::vector<uint64_t> shape;
};

// It owns nothing, so that a dispatch touches no reference count.
struct Argument {
  enum class Kind : uint8_t { Unbound, Memory, Same, Scalar, Param, Bytes };
  enum class Intent : uint8_t { Any, Read, Write };

  Kind kind = Kind::Unbound;
  Intent intent = Intent::Any;
  std::optional<DType> bound_as =
      {};             // of a Scalar or Param that came through bind_u32 and its kin
  uint32_t same = 0;  // the slot whose memory a Same names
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
  struct Held {
    View view;
    Expression param;
    std::vector<std::byte> bytes;
  };

  std::vector<Argument> arguments_;
  std::vector<std::shared_ptr<Held>> held_;
};

}  // namespace ferrule
