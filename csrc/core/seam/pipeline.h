// A loaded kernel, with everything that the recorder checks a dispatch against.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "core/base/abi.h"
#include "core/base/dtype.h"
#include "core/seam/debug_info.h"
#include "core/seam/loop_counts.h"
#include "core/seam/predicate.h"

namespace ferrule {

using Dim3 = std::array<uint64_t, 3>;

struct Parameter {
  enum class Kind : uint8_t { Scalar, In, Out, InOut, Tensor };

  std::string name;
  Kind kind = Kind::Scalar;
  DType dtype = DType::F32;
  uint8_t rank = 1;   // of an array; 1 takes a tensor of any shape as flat
  uint16_t word = 0;  // where it starts in the argument block
  Predicate predicate = {};
  Packing packing = Packing::None;  // of a Tensor
  uint8_t strides = 0;              // how many it takes; with 0, the array must be contiguous
  bool contiguous_rows = false;     // the last of those strides must be one element
  uint8_t alignment = 1;            // of an array's address, which a rebind must keep
  // On CUDA, the kernel reads this array before it waits for earlier kernels. So it may start early
  // only if no kernel that might still be running writes the array.
  bool read_early = false;
  // Unless this is 0, a native CUDA kernel takes a tensor map in place of the pointer. The array is
  // a matrix of 16-bit elements, and a box is this many rows of 128 bytes, which are swizzled.
  uint16_t box_rows = 0;

  bool is_array() const { return kind != Kind::Scalar; }
  bool is_written() const { return kind >= Kind::Out; }
  // How many words it has in the argument block.
  size_t words() const {
    if (!is_array()) return 1;
    return rank > 1 ? 2 + rank + strides : strides ? 3 * strides : 2;
  }
};

// Who wrote a kernel: the user, or one of ferrule's ops. An op's output must not overlap its other
// tensors, except that an elementwise op may run exactly in place. The op checks that when it
// records, and a rebind checks it again. A Copy kernel copies its first array to its second, for a
// copy of strided views.
enum class Origin : uint8_t { User, Op, ElementwiseOp, Copy };

// How the host turns the values of one `print` in a kernel into text.
struct PrintFormat {
  std::string text;  // for Python's str.format
  std::vector<DType> dtypes;
};

struct Signature {
  std::vector<Parameter> parameters;  // parameter n is slot n
  Dim3 workgroup_size{256, 1, 1};
  Origin origin = Origin::User;
  // The kernel is hand-written. It takes its parameters one by one in the backend's own convention,
  // never sees the argument block, and always runs whole groups.
  bool native = false;
  // The kernel uses shared memory, barriers or SIMD operations, so it runs only in whole groups of
  // `workgroup_size`.
  bool cooperative = false;
  // On CUDA, the kernel itself waits for earlier kernels, so programmatic dependent launch may
  // start it early.
  bool awaits = false;
  // A native CUDA kernel takes the Launch as one more parameter, with which it can report a Fault.
  bool takes_launch = false;
  bool wide_index = false;                // ids and lengths are 64-bit
  bool wide_offsets = false;              // a view's elements may lie 2^31 elements or more apart
  uint32_t shared_bytes = 0;              // static threadgroup memory
  uint32_t dynamic_shared = 0;            // how many arrays are sized at dispatch
  uint32_t cost = 1;                      // a rough count of operations per thread
  uint16_t shared_word = 0;               // where the dynamic sizes start in the argument block
  uint16_t words = 0;                     // the length of the argument block
  std::vector<PrintFormat> formats = {};  // one for each `print` in the kernel
  // Null unless the kernel was compiled for a debug device, whose checker then runs it.
  std::shared_ptr<const DebugInfo> debug = nullptr;
  // A closer count than `cost`. Null unless the kernel is generated for a backend that bounds work.
  std::shared_ptr<const LoopCounts> loop_counts = nullptr;

  // Sets each parameter's `word`, `shared_word` and `words`, by the layout in base/abi.h.
  void lay_out() {
    words = kLaunchWords;
    for (Parameter& p : parameters) {
      p.word = words;
      words += p.words();
    }
    shared_word = words;
    words += dynamic_shared;
  }
};

// A backend's loaded code. Each backend derives its own.
struct Executable {
  virtual ~Executable() = default;
  uint32_t max_threads = 0;  // per group, for this kernel
  uint32_t simd_width = 32;
  uint32_t shared_bytes = 0;  // static threadgroup memory, where only the backend's compiler knows
};

// A check in a kernel's source: of an index, of an integer power's exponent, or an assertion.
struct Site {
  enum class Kind : uint8_t { Bounds, Exponent, Assertion };

  std::string array;     // "x", or "x (axis 1)"
  std::string location;  // file, line and source text
  bool is_signed = true;
  uint32_t index_bits = 32;
  uint32_t width = 1;  // elements accessed from the index on
  Kind kind = Kind::Bounds;
  std::string message = {};  // an assertion's
};

// Kernels with the same digest share an Executable, but each has a Pipeline, for its source lines.
// A device keeps its pipelines until it closes, so commands point to them without owning them.
struct Pipeline {
  uint64_t device = 0;  // Device::id
  uint32_t id = 0;      // unique within the device
  std::string name;
  Signature signature;
  std::vector<Site> sites;
  uint32_t max_threads = 0;
  uint32_t simd_width = 0;
  const Executable* executable = nullptr;
};

}  // namespace ferrule
