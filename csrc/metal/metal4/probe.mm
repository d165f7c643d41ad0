// The experiments that metal/system.h lists under `probe`.
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <future>
#include <numeric>
#include <optional>
#include <thread>

#include "metal/metal4/argument_table.h"
#include "metal/metal4/compiler.h"
#include "metal/metal4/tensor.h"
#include "metal/paths.h"
#include "metal/system.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
// Not `using`, whose availability clang checks before it applies API_AVAILABLE_BEGIN.
typedef id<MTL4ComputeCommandEncoder> ComputeEncoder;

constexpr const char* kProbeSource = R"msl(
#include <metal_stdlib>
#include <metal_tensor>

struct Pointer { device uint* target; };

kernel void store_through(constant Pointer& pointer [[buffer(0)]]) { *pointer.target = 1; }

kernel void mark(device uchar* byte [[buffer(0)]]) { *byte = 1; }

kernel void mark_tensor(metal::tensor<device uchar, metal::dextents<int, 1>> bytes [[buffer(0)]]) {
  bytes[metal::array<int, 1>{8}] = 1;
}

kernel void spin(device ulong* words [[buffer(0)]]) {
  ulong x = 1;
  for (ulong left = words[0]; left > 0; --left) x = (x ^ x >> 29) * 0xbf58476d1ce4e5b9ul + 1;
  words[1] = x;
}
)msl";

template <class Body>
double seconds_of(Body&& body) {
  const auto start = Clock::now();
  body();
  return Seconds(Clock::now() - start).count();
}

// A minimal Metal 4 setup with one small buffer. It reports how each commit ended and, unlike
// Timeline, carries on after a failed commit.
class Harness {
 public:
  static constexpr size_t kBytes = 128;

  struct Outcome {
    std::string error;  // empty on success
    bool signalled;     // whether the queue signalled its event after the commit
  };

  explicit Harness(id<MTLDevice> device)
      : queue(require([device newMTL4CommandQueue], Errc::Unavailable, "a command queue")),
        manager(device, std::make_unique<ResidencySet>(device)),
        memory(manager, kBytes),
        buffer(Location::start_of(*memory).buffer()),
        device_(device),
        compiler_(device),
        table_(device),
        event_([device newSharedEvent]) {
    [queue addResidencySet:ResidencySet::of(manager).native()];
    manager.residency().commit();
    table_.bind(0, Location::start_of(*memory));
  }

  template <class Encode>
  Outcome run(Encode&& encode, Seconds timeout = Seconds(30)) {
    id<MTL4CommandAllocator> allocator = [device_ newCommandAllocator];
    id<MTL4CommandBuffer> command_buffer = [device_ newCommandBuffer];
    [command_buffer beginCommandBufferWithAllocator:allocator];
    ComputeEncoder encoder = [command_buffer computeCommandEncoder];
    encode(encoder);
    [encoder endEncoding];
    [command_buffer endCommandBuffer];
    allocators_.push_back(allocator);

    const auto report = std::make_shared<std::promise<std::string>>();
    std::future<std::string> error = report->get_future();
    MTL4CommitOptions* options = [MTL4CommitOptions new];
    [options addFeedbackHandler:^(id<MTL4CommitFeedback> feedback) {
      NSError* failure = feedback.error;
      report->set_value(failure ? concat("code ", failure.code, " (", describe(failure), ")") : "");
    }];
    [queue commit:&command_buffer count:1 options:options];
    [queue signalEvent:event_ value:++serial_];
    const bool reported = error.wait_for(timeout) == std::future_status::ready;
    return {reported ? error.get() : "no feedback", [event_ waitUntilSignaledValue:serial_
                                                                         timeoutMS:1000] != NO};
  }

  // Stores `argument` in the first word of `memory`, and runs one thread of a kernel on `memory`.
  Outcome run_kernel(id<MTLComputePipelineState> state, uint64_t argument) {
    std::memcpy(memory->host, &argument, sizeof argument);
    return run([&](ComputeEncoder encoder) {
      const MTLSize one = MTLSizeMake(1, 1, 1);
      [encoder setComputePipelineState:state];
      [encoder setArgumentTable:table_.native()];
      [encoder dispatchThreadgroups:one threadsPerThreadgroup:one];
    });
  }

  // Runs a small fill. Returns what went wrong, or an empty string.
  std::string try_fill(Seconds timeout) {
    memory->host[0] = std::byte{0};
    const auto fill = [&](ComputeEncoder encoder) {
      [encoder fillBuffer:buffer range:NSMakeRange(0, 4) value:7];
    };
    const std::string error = run(fill, timeout).error;
    return error.empty() && memory->host[0] != std::byte{7} ? "nothing written" : error;
  }

  id<MTLComputePipelineState> kernel(const char* entry, bool for_icbs = false) {
    auto* descriptor = Metal4Compiler::descriptor(compiler_.library(kProbeSource), entry);
    if (for_icbs) {
      descriptor.supportIndirectCommandBuffers = MTL4IndirectCommandBufferSupportStateEnabled;
    }
    return pipelines_.emplace_back(compiler_.build(descriptor));
  }

  // Slot 0 is initially bound to `memory`.
  ArgumentTable& table() { return table_; }

  id<MTL4CommandQueue> queue;
  MemoryManager manager;
  const InternalBuffer memory;
  id<MTLBuffer> buffer;

 private:
  id<MTLDevice> device_;
  const Metal4Compiler compiler_;
  ArgumentTable table_;
  id<MTLSharedEvent> event_;
  uint64_t serial_ = 0;
  std::vector<id<MTL4CommandAllocator>> allocators_;
  std::vector<id<MTLComputePipelineState>> pipelines_;
};

std::string describe_failure(Harness& harness, const Harness::Outcome& failed) {
  const std::string next = harness.try_fill(Seconds(5));
  return concat(failed.error, "; the queue's signal ", failed.signalled ? "fired" : "did not fire",
                "; the next commit ", next.empty() ? "worked" : "failed: ", next);
}

std::string failed_commit(id<MTLDevice> device) {
  Harness harness(device);
  constexpr uint64_t kUnmapped = 0x1000;
  const Harness::Outcome outcome = harness.run_kernel(harness.kernel("store_through"), kUnmapped);
  if (outcome.error.empty()) return "a store to an unmapped address did not fail its commit";
  return "a store to an unmapped address gave " + describe_failure(harness, outcome);
}

std::string queue_wait(id<MTLDevice> device, double seconds) {
  Harness harness(device);
  id<MTLSharedEvent> gate = [device newSharedEvent];
  [harness.queue waitForEvent:gate value:1];
  std::thread host([&] {
    std::this_thread::sleep_for(Seconds(seconds));
    with_autorelease_pool([&] { gate.signaledValue = 1; });
  });
  const std::string error = harness.try_fill(Seconds(seconds + 5));
  host.join();
  return concat("work held for ", seconds, " s ", error.empty() ? "ran" : "failed: ", error);
}

std::string watchdog(id<MTLDevice> device, double seconds) {
  Harness harness(device);
  id<MTLComputePipelineState> spin = harness.kernel("spin");
  for (uint64_t turns = 1 << 20;; turns *= 2) {
    Harness::Outcome outcome;
    const double took = seconds_of([&] { outcome = harness.run_kernel(spin, turns); });
    const double rounded = std::round(took * 100) / 100;
    if (!outcome.error.empty()) {
      return concat("a dispatch ended after ", rounded, " s with ",
                    describe_failure(harness, outcome));
    }
    if (2 * took > seconds) return concat("a dispatch of ", rounded, " s was left to finish");
  }
}

std::string odd_blits(id<MTLDevice> device) {
  Harness harness(device);
  auto* bytes = reinterpret_cast<uint8_t*>(harness.memory->host);
  int tried = 0, wrong = 0;
  for (size_t from = 0; from < 4; ++from) {
    for (size_t to = 32; to < 36; ++to) {
      for (size_t size = 1; size < 8; ++size, ++tried) {
        std::iota(bytes, bytes + Harness::kBytes, uint8_t{0});
        std::vector<uint8_t> expected(bytes, bytes + Harness::kBytes);
        std::copy_n(bytes + from, size, &expected[to]);
        std::fill_n(&expected[to + 32], size, uint8_t{0xff});
        const Harness::Outcome outcome = harness.run([&](ComputeEncoder encoder) {
          [encoder copyFromBuffer:harness.buffer
                     sourceOffset:from
                         toBuffer:harness.buffer
                destinationOffset:to
                             size:size];
          [encoder fillBuffer:harness.buffer range:NSMakeRange(to + 32, size) value:0xff];
        });
        if (!outcome.error.empty()) return "an odd blit gave " + outcome.error;
        wrong += !std::equal(expected.begin(), expected.end(), bytes);
      }
    }
  }
  return concat(wrong, " of ", tried, " combinations of offset and size went wrong");
}

std::string icbs() {
  return run_trial("icbs") ? "they match direct dispatch, and are used"
                           : "they gave a wrong result, so their commands are dispatched directly";
}

// How a probe uses its indirect command buffer (ICB). The defaults are what the backend does.
struct IcbUse {
  bool sets_table = false, pipeline_resident = true;
  size_t offset = 0;
};

// Runs an ICB whose one command sets a byte of the ICB's own buffer, and says where the write
// landed.
std::string mark_by_icb(id<MTLDevice> device, const IcbUse& use) {
  Harness harness(device);
  const InternalBuffer own(harness.manager, use.offset + Harness::kBytes);
  auto* descriptor = [MTLIndirectCommandBufferDescriptor new];
  descriptor.commandTypes = MTLIndirectCommandTypeConcurrentDispatch;
  descriptor.inheritPipelineState = NO;
  descriptor.inheritBuffers = NO;
  descriptor.maxKernelBufferBindCount = 1;
  id<MTLIndirectCommandBuffer> icb =
      [device newIndirectCommandBufferWithDescriptor:descriptor
                                     maxCommandCount:1
                                             options:MTLResourceStorageModeShared];
  const Resident resident(harness.manager,
                          require(icb, Errc::OutOfMemory, "an indirect command buffer"));
  id<MTLComputePipelineState> mark = harness.kernel("mark", true), unused = harness.kernel("spin");
  std::optional<Resident<id<MTLComputePipelineState>>> resident_mark;
  if (use.pipeline_resident) resident_mark.emplace(harness.manager, mark);
  harness.manager.residency().commit();

  const MTLSize one = MTLSizeMake(1, 1, 1);
  id<MTLIndirectComputeCommand> command = [icb indirectComputeCommandAtIndex:0];
  [command setComputePipelineState:mark];
  [command setKernelBuffer:Location::start_of(*own).buffer() offset:use.offset atIndex:0];
  [command concurrentDispatchThreadgroups:one threadsPerThreadgroup:one];
  const Harness::Outcome outcome = harness.run([&](ComputeEncoder encoder) {
    [encoder setComputePipelineState:unused];
    if (use.sets_table) [encoder setArgumentTable:harness.table().native()];
    [encoder executeCommandsInBuffer:icb withRange:NSMakeRange(0, 1)];
  });
  if (!outcome.error.empty()) return "the commit failed with " + outcome.error;
  const auto marked = [](const std::byte& byte) { return byte != std::byte{0}; };
  if (marked(own->host[use.offset])) return "the ICB wrote where it was told to";
  if (marked(own->host[use.offset & UINT32_MAX])) return "the ICB's offset was cut to 32 bits";
  return marked(harness.memory->host[0]) ? "the ICB wrote to the table's buffer"
                                         : "the ICB wrote nothing";
}

std::string tensor_residency(id<MTLDevice> device) {
  Harness harness(device);
  __attribute__((objc_precise_lifetime)) id<MTLTensor> tensor =
      new_tensor(*harness.memory, 0, {DType::U8, Packing::None, {Harness::kBytes}});
  [harness.table().native() setResource:tensor.gpuResourceID atBufferIndex:0];
  const Harness::Outcome outcome = harness.run_kernel(harness.kernel("mark_tensor"), 0);
  if (!outcome.error.empty()) return "the commit failed with " + outcome.error;
  return concat("with only its buffer resident, the tensor was ",
                harness.memory->host[8] == std::byte{1} ? "written" : "not written");
}

std::string archive(id<MTLDevice> device) {
  auto* capture = [MTL4PipelineDataSetSerializerDescriptor new];
  capture.configuration = MTL4PipelineDataSetSerializerConfigurationCaptureBinaries;
  auto* descriptor = [MTL4CompilerDescriptor new];
  descriptor.pipelineDataSetSerializer =
      [device newPipelineDataSetSerializerWithDescriptor:capture];
  const Metal4Compiler compiler(device, descriptor);

  // The clock makes the source unique, so that it misses the system's shader cache.
  const std::string source =
      concat("#include <metal_stdlib>\nkernel void fresh(device float* x [[buffer(0)]]) {\n",
             "  x[0] = metal::sin(x[1]) + ", Clock::now().time_since_epoch().count() % 9999991,
             ".0f;\n}\n");
  const auto microseconds = [](auto&& body) { return std::lround(seconds_of(body) * 1e6); };
  const auto compile = [&] { compiler.pipeline(compiler.library(source), "fresh"); };
  const long first = microseconds(compile), again = microseconds(compile);

  const auto path = std::filesystem::temp_directory_path() / concat("ferrule-", getpid(), ".mtl4a");
  NSURL* url = [NSURL fileURLWithPath:to_ns(path.string())];
  NSError* error = nil;
  if (![descriptor.pipelineDataSetSerializer serializeAsArchiveAndFlushToURL:url error:&error]) {
    return "the archive could not be written: " + describe(error);
  }
  bool hit = false;
  const long archived = microseconds([&] {
    auto* wanted = Metal4Compiler::descriptor(compiler.library(source), "fresh");
    id<MTL4Archive> opened = [device newArchiveWithURL:url error:nullptr];
    hit = [opened newComputePipelineStateWithDescriptor:wanted error:nullptr] != nil;
  });
  std::filesystem::remove(path);
  return concat("a new kernel took ", first, " us, the same again ", again, " us, and an archive ",
                hit ? "hit " : "miss ", archived, " us");
}

}  // namespace

std::string probe_metal4(id<MTLDevice> device, const std::string& question, double seconds) {
  if (question == "failed_commit") return failed_commit(device);
  if (question == "queue_wait") return queue_wait(device, seconds);
  if (question == "watchdog") return watchdog(device, seconds);
  if (question == "odd_blits") return odd_blits(device);
  if (question == "icbs") return icbs();
  if (question == "icb_table") return mark_by_icb(device, {.sets_table = true});
  if (question == "icb_offset") return mark_by_icb(device, {.offset = (1ul << 32) + 64});
  if (question == "icb_residency") return mark_by_icb(device, {.pipeline_resident = false});
  if (question == "tensor_residency") return tensor_residency(device);
  if (question == "archive") return archive(device);
  fail(Errc::Unavailable, "there is no Metal probe called ", question);
}

API_AVAILABLE_END
}  // namespace ferrule::metal
