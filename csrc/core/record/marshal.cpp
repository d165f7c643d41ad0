#include "core/record/marshal.h"

#include <bit>
#include <cstring>

#include "core/base/error.h"
#include "core/record/tensor_table.h"

namespace ferrule {
namespace {

using Intent = Argument::Intent;

// `parts` are passed by value: a reference would force the hot caller's variables out of registers.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Pipeline& pipeline, size_t slot,
                                                   Parts... parts) {
  fail(Errc::Bind, "kernel '", pipeline.name, "', slot ", slot, " (",
       pipeline.signature.parameters[slot].name, "): ", parts...);
}

[[noreturn, gnu::cold]] void refuse_count(const Pipeline& pipeline, size_t given) {
  std::string names;
  for (const Parameter& p : pipeline.signature.parameters) {
    names += concat(names.empty() ? "" : ", ", p.name);
  }
  fail(Errc::Bind, "kernel '", pipeline.name, "' takes ", pipeline.signature.parameters.size(),
       " arguments (", names, "), but ", given, " were given");
}

[[noreturn, gnu::cold]] void refuse_unbound(const Pipeline& pipeline, size_t slot) {
  refuse(pipeline, slot, "nothing is bound there; bind it before the dispatch");
}

[[gnu::noinline]] void check_native(const Pipeline& pipeline, size_t slot, const View& view,
                                    uint64_t offset) {
  const NativeTensor* tensor = offset ? nullptr : native_tensor_of(view);
  if (!tensor) {
    refuse(pipeline, slot,
           "it takes a whole native tensor, with no offset; make one with dev.native_tensor");
  }
  const char* const kNames[] = {"u8", "INT4", "FP8_E8M0"};  // by Packing
  const Packing wanted = pipeline.signature.parameters[slot].packing;
  if (tensor->layout.packing != wanted) {
    refuse(pipeline, slot, "it takes a native ", kNames[size_t(wanted)], " tensor, but was given ",
           kNames[size_t(tensor->layout.packing)], "; make one of that type over the same bytes");
  }
}

// A dispatch picks the variant of a kernel that suits its views, so few of these can fail.
void check_strided(const Pipeline& pipeline, size_t slot, const View& view, uint64_t offset,
                   bool writes) {
  const Signature& kernel = pipeline.signature;
  const Parameter& parameter = kernel.parameters[slot];
  const Strides& strides = *view.strides;
  if (kernel.native) {
    refuse(pipeline, slot,
           "a NativeKernel gets only an address, so it cannot take a strided view; ",
           "go through a contiguous tensor, with cb.copy to and from dev.empty_like(t), or with ",
           "t.contiguous() before recording; or write the kernel in Python");
  }
  if (writes && strides.overlap) {
    refuse(pipeline, slot, "it is written, but the tensor is ", view.unwritable(),
           "; pass the tensor that it is a view of, or a copy from contiguous()");
  }
  if (offset) {
    refuse(pipeline, slot, "a strided view cannot have a byte offset, and this one has ", offset,
           "; slice the view instead");
  }
  const bool is_flat = parameter.rank == 1;
  const bool rows = is_flat ? strides.merged.back().stride == 1 : view.has_contiguous_rows();
  if (parameter.strides < (is_flat ? strides.merged.size() : parameter.rank) ||
      (parameter.contiguous_rows && !rows) || (strides.last > INT32_MAX && !kernel.wide_offsets)) {
    refuse(pipeline, slot, "the pipeline was not compiled for this view's strides; ",
           "dispatch the kernel itself with a list of arguments, or pass a contiguous tensor");
  }
}

Word scalar_from_bytes(const Pipeline& pipeline, size_t slot, std::span<const std::byte> bytes) {
  const DType dtype = pipeline.signature.parameters[slot].dtype;
  if (bytes.size() != info(dtype).size) {
    refuse(pipeline, slot, "it is one ", info(dtype).name, " of ", int(info(dtype).size),
           " bytes, but ", bytes.size(), " bytes were given; pass a number");
  }
  Word bits = 0;
  std::memcpy(&bits, bytes.data(), bytes.size());
  if (dtype == DType::I8) return uint32_t(int8_t(bits));
  if (dtype == DType::I16) return uint32_t(int16_t(bits));
  return dtype == DType::Bool ? bits != 0 : bits;
}

}  // namespace

Word encode_scalar(const Pipeline& pipeline, size_t slot, const Number& value,
                   const Expression* source) {
  const DType dtype = pipeline.signature.parameters[slot].dtype;
  if (const auto bits = value.encode(dtype)) return *bits;
  refuse(pipeline, slot, source ? concat(source->text(), " = ") : "", value, " does not fit ",
         describe_range(dtype), "; pass a value that does, or change the parameter's type");
}

inline void Marshalled::add_scalar(const Pipeline& pipeline, size_t slot,
                                   const Argument& argument) {
  const Parameter& parameter = pipeline.signature.parameters[slot];
  const auto is_float = [](DType dtype) { return info(dtype).kind == DTypeInfo::Float; };
  if (argument.bound_as && is_float(*argument.bound_as) != is_float(parameter.dtype)) {
    refuse(pipeline, slot, "it is ", info(parameter.dtype).name, ", but was bound as ",
           info(*argument.bound_as).name, "; use the bind call of its own type");
  }
  Word& word = block[parameter.word];
  if (argument.kind == Argument::Kind::Scalar) [[likely]] {
    word = encode_scalar(pipeline, slot, argument.scalar);
  } else if (argument.kind == Argument::Kind::Param) {
    word = 0;
    has_params = true;
  } else if (argument.kind == Argument::Kind::Bytes) {
    word = scalar_from_bytes(pipeline, slot, argument.bytes);
  } else if (argument.kind == Argument::Kind::Memory && argument.view->buffer->constants) {
    const View& view = *argument.view;
    word = scalar_from_bytes(pipeline, slot, {view.buffer->memory.host + view.offset, view.nbytes});
  } else if (argument.kind == Argument::Kind::Unbound) {
    refuse_unbound(pipeline, slot);
  } else {
    refuse(pipeline, slot, "it is a scalar ", info(parameter.dtype).name,
           ", but a tensor or buffer was given; pass a number");
  }
}

inline void Marshalled::add_array(const Pipeline& pipeline, size_t slot, const View& view,
                                  uint64_t offset, Intent intent) {
  const Parameter& parameter = pipeline.signature.parameters[slot];
  const DTypeInfo& element = info(parameter.dtype);
  const Buffer& buffer = *view.buffer;
  // A signature does not say whether a native tensor is written. It counts as written unless the
  // caller wraps it in fr.Read.
  const bool native = parameter.kind == Parameter::Kind::Tensor;
  const bool writes =
      native ? intent != Intent::Read : parameter.is_written() || intent == Intent::Write;
  if (buffer.device != pipeline.device) {
    refuse(pipeline, slot, "the tensor belongs to another device; copy it to this one first");
  }
  if (view.dtype && *view.dtype != parameter.dtype) {
    refuse(pipeline, slot, "it takes ", element.name, ", but the tensor is ",
           info(*view.dtype).name, "; cast it, or reinterpret it with view(fr.", element.name, ")");
  }
  if (native) [[unlikely]]
    check_native(pipeline, slot, view, offset);
  if (writes && (buffer.read_only || buffer.constants || intent == Intent::Read)) {
    refuse(pipeline, slot, "it is written, but was given ",
           buffer.constants   ? "constant bytes"
           : buffer.read_only ? "read-only memory"
                              : "as fr.Read",
           "; pass a tensor that may be written");
  }
  if (offset > view.nbytes) {
    refuse(pipeline, slot, "offset ", offset, " is past the end of its ", view.nbytes,
           " bytes; offsets count bytes");
  }
  const size_t nbytes = view.nbytes - offset;
  // An empty view may start just past its buffer's end, an address that a backend could take for
  // another buffer's. So an empty view is bound at offset 0.
  const size_t start = nbytes ? view.offset + offset : 0;
  const uint64_t address = buffer.memory.address + start;
  if (nbytes && address & (element.size - 1)) {
    refuse(pipeline, slot, "the data at byte offset ", start, " is not aligned for ", element.name,
           "; its address must be a multiple of ", int(element.size));
  }
  const uint64_t count =
      view.strides ? view.strides->count : nbytes >> std::countr_zero(element.size);
  if (buffer.constants && count * element.size != nbytes) {
    refuse(pipeline, slot, nbytes, " bytes are not a whole number of ", element.name,
           "; pass a multiple of ", int(element.size));
  }
  const bool narrow = !pipeline.signature.wide_index && !pipeline.signature.native;
  const auto check_length = [&](uint64_t length) {
    if (length <= INT32_MAX || !narrow) return;
    refuse(pipeline, slot, "it has ", length, " elements, and i32 indices reach ", INT32_MAX,
           "; declare the kernel with index=fr.i64");
  };
  check_length(count);
  if (!parameter.predicate.accepts(count)) {
    refuse(pipeline, slot, "it has ", count, " elements, but its shape_predicate needs ",
           parameter.predicate.text, "; pass a tensor whose size meets it");
  }
  Word* words = block + parameter.word;
  words[0] = address;
  words[1] = count;
  if (parameter.rank > 1) {
    if (offset != 0 || view.shape.size() != parameter.rank) {
      refuse(pipeline, slot, "it takes a tensor of rank ", int(parameter.rank), ", but was given ",
             offset || !view.dtype ? "flat bytes" : concat("rank ", view.shape.size()),
             "; slice or reshape it");
    }
    for (size_t axis = 0; axis < parameter.rank; ++axis) {
      words[2 + axis] = view.shape[axis];
      check_length(view.shape[axis]);
    }
  }
  uses[use_count++] = {&view.buffer, start, nbytes, nullptr, writes};
  if (view.strides || parameter.strides) [[unlikely]]
    add_strided(pipeline, slot, view, offset);
}

// Completes `add_array` for a view with strides, or for a parameter that takes them.
[[gnu::noinline]] void Marshalled::add_strided(const Pipeline& pipeline, size_t slot,
                                               const View& view, uint64_t offset) {
  const Parameter& parameter = pipeline.signature.parameters[slot];
  Use& use = uses[use_count - 1];
  if (view.strides) {
    check_strided(pipeline, slot, view, offset, use.writes);
    use = Use::of(view, use.writes);
  }
  Word* const words = block + parameter.word;
  if (parameter.rank > 1) {
    Word contiguous = 1;
    for (size_t axis = parameter.rank; axis-- > 0; contiguous *= view.shape[axis]) {
      words[2 + parameter.rank + axis] = view.strides ? view.strides->by_axis[axis] : contiguous;
    }
    return;
  }
  // A kernel may take more axes than the view has. The first ones then get the extent 1.
  const Axis whole{std::max<Word>(words[1], 1), 1};
  const std::span axes = view.strides ? std::span(view.strides->merged) : std::span(&whole, 1);
  const size_t padding = parameter.strides - axes.size();
  Word *const strides = words + 2, *divisors = strides + parameter.strides;
  for (size_t axis = 0; axis < parameter.strides; ++axis) {
    const auto [extent, stride] = axis < padding ? Axis{1, 0} : axes[axis - padding];
    strides[axis] = stride;
    if (axis == 0) continue;
    *divisors++ = extent;
    *divisors++ = axis > padding ? view.strides->reciprocals[axis - padding] : 0;
  }
}

[[gnu::noinline]] void Marshalled::add_other_array(const Pipeline& pipeline, size_t slot,
                                                   std::span<const Argument> arguments,
                                                   Arena& arena) {
  const Argument& argument = arguments[slot];
  const auto& parameters = pipeline.signature.parameters;
  const auto add_constant = [&](std::span<const std::byte> bytes) {
    constants_.reserve(kMaxSlots);  // `uses` points into it, so it must never reallocate
    constants_.push_back({arena.write(bytes, kMaxInlineBytes), argument.bound_as, {}});
    add_array(pipeline, slot, constants_.back(), 0, Intent::Any);
  };
  if (argument.kind == Argument::Kind::Same) {
    const size_t other = argument.same;
    if (other >= arguments.size() || arguments[other].kind != Argument::Kind::Memory ||
        !(parameters[other].is_written() || arguments[other].intent == Intent::Write)) {
      refuse(pipeline, slot, "fr.Same(", other, ") must name a tensor or buffer that is written, ",
             "among slots 0 to ", arguments.size() - 1);
    }
    add_array(pipeline, slot, *arguments[other].view, argument.offset, Intent::Any);
  } else if (argument.kind == Argument::Kind::Bytes) {
    add_constant(argument.bytes);
  } else if (argument.kind == Argument::Kind::Scalar && argument.bound_as) {
    const Word bits = argument.scalar.encode(*argument.bound_as).value();
    add_constant(std::as_bytes(std::span(&bits, 1)).first(info(*argument.bound_as).size));
  } else if (argument.kind == Argument::Kind::Unbound) {
    refuse_unbound(pipeline, slot);
  } else {
    refuse(pipeline, slot, "it is an array of ", info(parameters[slot].dtype).name,
           ", but a scalar was given; pass a tensor");
  }
}

Marshalled::Marshalled(const Pipeline& pipeline, std::span<const Argument> arguments,
                       Arena& arena) {
  const auto& parameters = pipeline.signature.parameters;
  if (arguments.size() != parameters.size()) refuse_count(pipeline, arguments.size());
  for (size_t slot = 0; slot < arguments.size(); ++slot) {
    const Argument& argument = arguments[slot];
    if (!parameters[slot].is_array()) {
      add_scalar(pipeline, slot, argument);
    } else if (argument.kind == Argument::Kind::Memory) [[likely]] {
      add_array(pipeline, slot, *argument.view, argument.offset, argument.intent);
    } else {
      add_other_array(pipeline, slot, arguments, arena);
    }
  }
}

}  // namespace ferrule
