#include "metal/trial.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace ferrule::metal {
namespace {

// The result depends on everything that an ICB's command holds: buffers, constants, threadgroup
// memory and the grid. It also changes if any two steps run out of order.
constexpr const char* kTrialSource = R"msl(
#include <metal_stdlib>

struct Block { ulong launch[8], arrays[4], salt; };

kernel void stir(device const uint* x [[buffer(0)]], device uint* y [[buffer(1)]],
                 constant Block& block [[buffer(30)]], threadgroup uint* staged [[threadgroup(0)]],
                 uint i [[thread_position_in_grid]], uint local [[thread_position_in_threadgroup]],
                 uint size [[threads_per_threadgroup]]) {
  staged[local] = x[i] * 2654435761u + uint(block.salt);
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  y[i] = (y[i] >> 1) ^ staged[size - 1 - local];
}
)msl";

constexpr uint32_t kGroup = 64, kGroups = 16, kElements = kGroup * kGroups, kSteps = 16;

// Builds batches by hand, and submits them straight to a backend.
class Trial {
 public:
  explicit Trial(Backend& backend) : backend_(backend) {
    using enum Parameter::Kind;
    Signature& signature = pipeline_.signature;
    signature.parameters = {{"x", In, DType::U32}, {"y", InOut, DType::U32}, {"salt", Scalar}};
    signature.dynamic_shared = 1;
    signature.lay_out();
    executable_ = backend.load(kTrialSource, "stir", signature, false);
    pipeline_.executable = executable_.get();
    buffer_->memory = backend.allocate(2 * kElements * sizeof(uint32_t), Placement::Device);
  }
  ~Trial() { backend_.release(buffer_->memory); }

  // Returns the buffer's final contents. The inner batch runs as an ICB, or as direct dispatches if
  // `reuse` is empty.
  std::vector<uint32_t> run(std::optional<Reuse> reuse) {
    const auto inner = std::make_shared<Batch>(), outer = std::make_shared<Batch>();
    for (uint32_t step = 0; step < kSteps; ++step) add_step(*inner, step);
    // Direct dispatches surround the ICB, so that an argument table is in use just before it.
    add_step(*outer, kSteps + 1);
    outer->indirect.push_back({inner, reuse ? backend_.prepare(*inner, *reuse) : nullptr, {}});
    add(*outer, Command::Kind::Indirect);
    add_step(*outer, kSteps);

    auto* words = reinterpret_cast<uint32_t*>(buffer_->memory.host);
    std::iota(words, words + 2 * kElements, 1u);
    const Submission submission{outer, nullptr, {}};
    backend_.submit(submission, ++serial_);
    while (backend_.wait(serial_, std::chrono::seconds(1)) < serial_) continue;
    backend_.finish(serial_);
    return {words, words + 2 * kElements};
  }

 private:
  // Gives each command a level of its own, so that barriers separate all the commands.
  static Command& add(Batch& batch, Command::Kind kind) {
    Command& command = batch.commands.emplace_back();
    command.kind = kind;
    command.level = batch.levels++;
    batch.order.push_back(command.level);
    return command;
  }

  // Each step reads the half of the buffer that the previous step wrote, and writes the other half.
  // Two steps in three have a partial last threadgroup, which covers both kinds of dispatch.
  void add_step(Batch& batch, uint32_t step) const {
    Command& command = add(batch, Command::Kind::Dispatch);
    command.pipeline = &pipeline_;
    command.first_word = static_cast<uint32_t>(batch.words.size());
    command.first_binding = static_cast<uint32_t>(batch.bindings.size());
    command.binding_count = 2;
    const Launch launch{0, {kElements - step % 3, 1, 1}, {kGroups, 1, 1}, {kGroup, 1, 1}, 0, 0};
    batch.words.resize(batch.words.size() + kLaunchWords);
    std::memcpy(&batch.words[batch.words.size() - kLaunchWords], &launch, sizeof launch);
    for (const uint32_t written : {0u, 1u}) {
      const size_t half = kElements * sizeof(uint32_t);
      batch.bindings.push_back({static_cast<uint32_t>(batch.ranges.size()), written});
      batch.ranges.push_back({{buffer_, (step + written) % 2 * half, half}});
      batch.words.insert(batch.words.end(), {batch.ranges.back().address(), kElements});
    }
    batch.words.insert(batch.words.end(), {step, kGroup * sizeof(uint32_t)});
  }

  Backend& backend_;
  std::unique_ptr<Executable> executable_;
  Pipeline pipeline_;
  const std::shared_ptr<Buffer> buffer_ = std::make_shared<Buffer>();
  uint64_t serial_ = 0;
};

}  // namespace

std::string compare_indirect_with_direct(Backend& backend) {
  try {
    Trial trial(backend);
    const std::vector<uint32_t> expected = trial.run(std::nullopt);
    if (trial.run(Reuse::Indirect) != expected) return "an ICB gave a wrong result";
    if (trial.run(Reuse::OptimizedIndirect) != expected) {
      return "an optimized ICB gave a wrong result";
    }
    return "";
  } catch (const Error& error) {
    if (error.code() == Errc::OutOfMemory) throw;
    return error.what();
  }
}

}  // namespace ferrule::metal
