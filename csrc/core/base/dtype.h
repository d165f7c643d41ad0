// Element types. The numbers are those of ferrule.DType.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ferrule {

enum class DType : uint8_t { F32, F16, BF16, I8, U8, I16, U16, I32, U32, I64, U64, Bool };

// What the bytes of a u8 native tensor hold. The numbers are those of ferrule._dtypes.Packing.
enum class Packing : uint8_t { None, Int4, Fp8 };

struct DTypeInfo {
  const char* name;
  uint8_t size;
  enum Kind : uint8_t { Float, Signed, Unsigned, Bool } kind;
};

inline constexpr DTypeInfo kDTypes[] = {
    {"f32", 4, DTypeInfo::Float},    {"f16", 2, DTypeInfo::Float},
    {"bf16", 2, DTypeInfo::Float},   {"i8", 1, DTypeInfo::Signed},
    {"u8", 1, DTypeInfo::Unsigned},  {"i16", 2, DTypeInfo::Signed},
    {"u16", 2, DTypeInfo::Unsigned}, {"i32", 4, DTypeInfo::Signed},
    {"u32", 4, DTypeInfo::Unsigned}, {"i64", 8, DTypeInfo::Signed},
    {"u64", 8, DTypeInfo::Unsigned}, {"bool_", 1, DTypeInfo::Bool},
};

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }

}  // namespace ferrule
