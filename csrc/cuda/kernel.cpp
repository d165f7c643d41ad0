#include "cuda/kernel.h"

#include <cstring>

namespace ferrule::cuda {
namespace {

constexpr unsigned kCopyFillThreads = 256, kCopyFillGroupsPerMultiprocessor = 32;

// The copy and fill kernel, in PTX, which the driver compiles without NVRTC. It is a grid-stride
// loop over units of `width` bytes: 16 at WIDE, and 4 or 1 at NARROW. TAIL then sends the bytes
// left over through NARROW one by one. A `from` of 0 means a fill with the 8-byte `pattern`.
constexpr char kCopyFillPrologue[] = R"(
.address_size 64
.visible .entry mover(.param .u64 p_to, .param .u64 p_from, .param .u64 p_nbytes,
                      .param .u64 p_pattern, .param .u64 p_width) {
  .reg .pred copies, done, wide, words;
  .reg .u32 group, size, thread, groups, shift, value;
  .reg .u64 to, from, nbytes, pattern, width, id, at, step, whole, source, target, low, high;
  ld.param.u64 to, [p_to];
  ld.param.u64 from, [p_from];
  ld.param.u64 nbytes, [p_nbytes];
  ld.param.u64 pattern, [p_pattern];
  ld.param.u64 width, [p_width];
  mov.u32 group, %ctaid.x;
  mov.u32 groups, %nctaid.x;
  mov.u32 thread, %tid.x;
  mov.u32 size, %ntid.x;
  mad.lo.u32 thread, group, size, thread;
  cvt.u64.u32 id, thread;
  mul.wide.u32 step, groups, size;
  mul.lo.u64 step, step, width;
  mul.lo.u64 at, id, width;
  neg.s64 whole, width;
  and.b64 whole, whole, nbytes;
  setp.ne.u64 copies, from, 0;
  setp.eq.u64 wide, width, 16;
  setp.eq.u64 words, width, 4;
)";

constexpr char kCopyFillWait[] = R"(
  griddepcontrol.launch_dependents;
  griddepcontrol.wait;
)";

constexpr char kCopyFillBody[] = R"(
  @!wide bra NARROW;
  mov.u64 low, pattern;
  mov.u64 high, pattern;
WIDE:
  setp.ge.u64 done, at, whole;
  @done bra TAIL;
  add.u64 source, from, at;
  add.u64 target, to, at;
  @copies ld.global.v2.u64 {low, high}, [source];
  st.global.v2.u64 [target], {low, high};
  add.u64 at, at, step;
  bra WIDE;
TAIL:
  add.u64 at, whole, id;
  mov.u64 whole, nbytes;
  setp.ne.u64 words, whole, whole;
NARROW:
  setp.ge.u64 done, at, whole;
  @done bra AFTER;
  add.u64 source, from, at;
  add.u64 target, to, at;
  cvt.u32.u64 shift, at;
  and.b32 shift, shift, 7;
  shl.b32 shift, shift, 3;
  shr.u64 low, pattern, shift;
  cvt.u32.u64 value, low;
  @words bra WORD;
  @copies ld.global.u8 value, [source];
  st.global.u8 [target], value;
  bra NEXT;
WORD:
  @copies ld.global.u32 value, [source];
  st.global.u32 [target], value;
NEXT:
  add.u64 at, at, step;
  bra NARROW;
AFTER:
  @words bra TAIL;
  ret;
}
)";

constexpr char kWriteValueSource[] = R"(
.version 7.8
.target sm_70
.address_size 64
.visible .entry publish(.param .u64 p_address, .param .u64 p_value) {
  .reg .u64 address, value;
  ld.param.u64 address, [p_address];
  ld.param.u64 value, [p_value];
  st.release.sys.global.u64 [address], value;
  ret;
}
)";

// `array` is a matrix's words in an argument block.
void encode_map(TensorMap& map, const Word* array, uint32_t box_rows) {
  const uint64_t extents[] = {array[3], array[2]}, row_bytes = 2 * extents[0];
  const uint32_t box[] = {64, box_rows}, steps[] = {1, 1};
  check(cu.TensorMapEncodeTiled(&map, kMapOf16Bits, 2, reinterpret_cast<void*>(array[0]), extents,
                                &row_bytes, box, steps, kNotInterleaved, kSwizzle128, kPromote256,
                                kFillWithZeros),
        "describing a matrix");
}

}  // namespace

Kernel::Kernel(Context owner, const std::string& image, const std::string& entry) : context(owner) {
  Module loaded;
  check(cu.ModuleLoadData(&loaded, image.c_str()), "loading a kernel", Errc::Compile);
  module.reset(loaded);
  check(cu.ModuleGetFunction(&function, loaded, entry.c_str()), "finding a kernel", Errc::Compile);
  int threads;
  check(cu.FuncGetAttribute(&threads, kMaxThreads, function), "loading a kernel", Errc::Compile);
  max_threads = uint32_t(threads);
  int width;  // of a cluster; a GPU that has no clusters may refuse the question
  clustered = cu.FuncGetAttribute(&width, kClusterWidth, function) == Status::Success && width > 0;
}

Kernel::~Kernel() {
  const ContextScope scope(context);
  module.reset();
}

void Kernel::check_parameters(const std::string& entry, const Signature& signature) const {
  std::string declared, expected;
  // The driver has no count of parameters, so ask for each in turn until it refuses.
  for (size_t index = 0, offset, size;
       cu.FuncGetParamInfo(function, index, &offset, &size) == Status::Success; ++index) {
    declared += concat(index ? ", " : "", size);
  }
  for (const Parameter& parameter : signature.parameters) {
    const size_t size = parameter.is_array() ? 8 : info(parameter.dtype).size;
    expected += concat(expected.empty() ? "" : ", ", parameter.box_rows ? sizeof(TensorMap) : size);
  }
  if (signature.takes_launch) expected += concat(", ", sizeof(Launch));
  if (declared == expected) return;
  fail(Errc::Compile, "the parameters of ", entry, " have sizes (", declared,
       ") in its CUDA source, ", "but (", expected,
       ") in its signature; declare a pointer for each array, and each scalar by value");
}

void Kernel::plan_shared_memory(const Signature& signature, uint32_t limit) {
  if (signature.shared_bytes > limit) {
    fail(Errc::Compile, "the kernel's shared arrays take ", signature.shared_bytes,
         " bytes, and this device's limit is ", limit, "; use smaller tiles");
  }
  if (signature.shared_bytes > kMaxStaticShared) static_bytes_in_dynamic = signature.shared_bytes;
  if (!signature.dynamic_shared && !static_bytes_in_dynamic) return;
  int declared;
  check(cu.FuncGetAttribute(&declared, kStaticShared, function), "loading a kernel", Errc::Compile);
  if (signature.native) shared_bytes = uint32_t(declared);
  check(cu.FuncSetAttribute(function, kMaxDynamicShared, int(limit) - declared),
        "allowing a kernel its shared memory", Errc::Compile);
}

std::unique_ptr<Kernel> load_copy_fill_kernel(Context context, bool programmatic) {
  const std::string source =
      concat(".version 7.8\n.target sm_", programmatic ? 90 : 70, kCopyFillPrologue,
             programmatic ? kCopyFillWait : "", kCopyFillBody);
  return std::make_unique<Kernel>(context, source, "mover");
}

std::unique_ptr<Kernel> load_write_value_kernel(Context context) {
  return std::make_unique<Kernel>(context, kWriteValueSource, "publish");
}

void LaunchParams::set_copy_fill(const LaunchTarget& target, uint64_t to, uint64_t from,
                                 uint64_t nbytes, uint64_t pattern) {
  const uint64_t width = (to | from) % 16 == 0 ? 16 : (to | from) % 4 == 0 ? 4 : 1;
  const uint64_t groups =
      std::min<uint64_t>(nbytes / width / kCopyFillThreads + 1,
                         target.multiprocessors * kCopyFillGroupsPerMultiprocessor);
  word_count = 0;
  for (Word word : {to, from, nbytes, pattern, width}) {
    arguments_[word_count] = words + word_count;
    words[word_count++] = word;
  }
  node = {target.copy_fill, {{unsigned(groups), 1, 1}, {kCopyFillThreads, 1, 1}, 0}, arguments_};
}

LaunchParams::LaunchParams(const LaunchTarget& target, const Submission& submission,
                           const Command& command) {
  if (command.kind == Command::Kind::Copy) {
    const auto [source, destination, nbytes] = submission.args<CopyArgs>(command);
    set_copy_fill(target, destination, source, nbytes, 0);
    return;
  }
  if (command.kind == Command::Kind::Fill) {
    auto [destination, nbytes, pattern, width] = submission.args<FillArgs>(command);
    // Repeat the pattern across 8 bytes.
    for (; width < 8; width *= 2) pattern |= pattern << 8 * width;
    set_copy_fill(target, destination, 0, nbytes, pattern);
    return;
  }
  const Launch& launch = submission.args<Launch>(command);
  if (launch.empty()) {
    set_copy_fill(target, 0, 0, 0, 0);
    return;
  }
  const Signature& signature = command.pipeline->signature;
  word_count = signature.words;
  std::copy_n(submission.block(command), word_count, words);
  words[offsetof(Launch, fault) / sizeof(Word)] = target.fault_log;
  // A generated kernel takes the whole argument block by value, and a native one each parameter.
  arguments_[0] = words;
  if (signature.native) {
    for (size_t slot = 0; slot < signature.parameters.size(); ++slot) {
      const Parameter& parameter = signature.parameters[slot];
      arguments_[slot] = words + parameter.word;
      if (!parameter.box_rows) continue;
      encode_map(maps_[slot], words + parameter.word, parameter.box_rows);
      arguments_[slot] = &maps_[slot];
    }
    arguments_[signature.parameters.size()] = words;  // read only if it `takes_launch`
  }
  const Kernel& kernel = *static_cast<const Kernel*>(command.pipeline->executable);
  node = {kernel.function, {{}, {}, kernel.static_bytes_in_dynamic}, arguments_};
  std::ranges::copy(launch.groups, node.geometry.groups);
  std::ranges::copy(launch.group, node.geometry.group);
  for (size_t index = 0; index < signature.dynamic_shared; ++index) {
    node.geometry.shared_bytes += unsigned(words[signature.shared_word + index] + 15) & ~15u;
  }
}

}  // namespace ferrule::cuda
