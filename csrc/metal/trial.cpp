#include "metal/trial.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace ferrule::metal {
namespace {

// This is written as a generated kernel is. The result depends on addresses in the argument block,
// threadgroup memory, SIMD groups and the grid. It also changes if any two steps run out of order.
constexpr const char* kTrialSource = R"msl(
#include <metal_stdlib>

struct Block { ulong header[2], launch[8], x, x_length, y, y_length, salt; };

kernel void stir(constant Block& block [[buffer(30)]], threadgroup uint* staged [[threadgroup(0)]],
                 uint i [[thread_position_in_grid]], uint local [[thread_position_in_threadgroup]],
                 uint size [[threads_per_threadgroup]]) {
  device const uint* x = reinterpret_cast<device const uint*>(block.x);
  device uint* y = reinterpret_cast<device uint*>(block.y);
  staged[local] = x[i] * 2654435761u + uint(block.salt) + metal::simd_min(local);
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  y[i] = (y[i] >> 1) ^ staged[size - 1 - local];
}
)msl";

constexpr uint32_t kGroup = 64, kGroups = 16, kElements = kGroup * kGroups, kSteps = 16;
constexpr size_t kHalfBytes = kElements * sizeof(uint32_t);

// Builds batches by hand, and does the same steps on the host. Each command reads one half of a
// buffer and writes the other, and has a level of its own.
class Trial {
 public:
  explicit Trial(Backend& backend) : backend_(backend), expected_(2 * kElements) {
    using enum Parameter::Kind;
    Signature& signature = pipeline_.signature;
    signature.parameters = {{"x", In, DType::U32}, {"y", InOut, DType::U32}, {"salt", Scalar}};
    signature.dynamic_shared = 1;
    signature.lay_out();
    executable_ = backend.load(kTrialSource, "stir", signature, false);
    pipeline_.executable = executable_.get();
    if (executable_->simd_width != 32) {
      fail(Errc::Unavailable, "the GPU has SIMD groups of ", executable_->simd_width,
           " threads, and the kernel language needs 32");
    }
    buffer_->memory = backend.allocate(2 * kHalfBytes, Placement::Device);
    std::iota(expected_.begin(), expected_.end(), 1u);
    std::memcpy(buffer_->memory.host, expected_.data(), 2 * kHalfBytes);
  }
  ~Trial() { backend_.release(buffer_->memory); }

  // Direct dispatches surround the inner batch, so that an argument table is in use just before it.
  Submission make_submission(std::optional<Reuse> reuse) {
    const auto inner = std::make_shared<Batch>(), outer = std::make_shared<Batch>();
    add_step(*outer);
    for (uint32_t step = 0; step < kSteps; ++step) add_step(*inner);
    outer->indirect.push_back({inner, reuse ? backend_.prepare(*inner, *reuse) : nullptr, {}});
    add(*outer, Command::Kind::Indirect, 0).first_word = 0;
    add_step(*outer);
    add_copy(*outer);
    add_step(*outer);
    return {outer, nullptr, {}};
  }

  bool is_right() const {
    return std::memcmp(buffer_->memory.host, expected_.data(), 2 * kHalfBytes) == 0;
  }

 private:
  static Command& add(Batch& batch, Command::Kind kind, uint8_t bindings) {
    Command& command = batch.commands.emplace_back();
    command.kind = kind;
    command.level = batch.levels++;
    command.first_word = static_cast<uint32_t>(batch.words.size());
    command.first_binding = static_cast<uint32_t>(batch.bindings.size());
    command.binding_count = bindings;
    batch.order.push_back(command.level);
    return command;
  }

  // Binds the start of the half that this turn reads or writes, and returns its address.
  uint64_t bind(Batch& batch, uint32_t written, size_t nbytes) const {
    batch.bindings.push_back({static_cast<uint32_t>(batch.ranges.size()), written});
    batch.ranges.push_back({{buffer_, (turn_ + written) % 2 * kHalfBytes, nbytes}});
    return batch.ranges.back().address();
  }

  uint32_t* half(uint32_t written) { return &expected_[(turn_ + written) % 2 * kElements]; }

  // Two steps in three have a partial last threadgroup, which covers both kinds of dispatch.
  void add_step(Batch& batch) {
    const uint32_t threads = kElements - turn_ % 3;
    add(batch, Command::Kind::Dispatch, 2).pipeline = &pipeline_;
    const Launch launch{0, {threads, 1, 1}, {kGroups, 1, 1}, {kGroup, 1, 1}, 0, 0};
    batch.words.resize(batch.words.size() + kLaunchWords);
    std::memcpy(&batch.words[batch.words.size() - kLaunchWords], &launch, sizeof launch);
    for (const uint32_t written : {0u, 1u}) {
      batch.words.insert(batch.words.end(), {bind(batch, written, kHalfBytes), kElements});
    }
    batch.words.insert(batch.words.end(), {turn_, kGroup * sizeof(uint32_t)});

    for (uint32_t i = 0; i < threads; ++i) {
      const uint32_t first = i / kGroup * kGroup;
      const uint32_t mirror = std::min(kGroup, threads - first) - 1 - i % kGroup;
      const uint32_t staged = half(0)[first + mirror] * 2654435761u + turn_ + mirror / 32 * 32;
      half(1)[i] = half(1)[i] >> 1 ^ staged;
    }
    ++turn_;
  }

  void add_copy(Batch& batch) {
    constexpr size_t kBytes = kHalfBytes / 2;
    add(batch, Command::Kind::Copy, 2);
    batch.words.insert(batch.words.end(), {bind(batch, 0, kBytes), bind(batch, 1, kBytes), kBytes});
    std::memcpy(half(1), half(0), kBytes);
    ++turn_;
  }

  Backend& backend_;
  std::vector<uint32_t> expected_;
  std::unique_ptr<Executable> executable_;
  Pipeline pipeline_;
  const std::shared_ptr<Buffer> buffer_ = std::make_shared<Buffer>();
  uint32_t turn_ = 0;
};

}  // namespace

bool passes_trial(Backend& backend, uint64_t& serial, std::optional<Reuse> reuse) {
  Trial trial(backend);
  const Submission first = trial.make_submission(reuse), second = trial.make_submission(reuse);
  uint64_t finished = serial;
  const auto drain = [&] {
    while (backend.wait(serial, std::chrono::seconds(1)) < serial) continue;
    while (finished < serial) backend.finish(++finished);
  };
  try {
    for (const Submission* submission : {&first, &second}) {
      backend.submit(*submission, serial + 1);
      ++serial;
    }
  } catch (const Error&) {
    drain();
    throw;
  }
  drain();
  return trial.is_right();
}

}  // namespace ferrule::metal
