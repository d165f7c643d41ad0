#include "metal/work.h"

#include <cstdlib>

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

WorkLimit::WorkLimit(uint32_t cores) : most_(kPerCore * cores) {
  const char* const given = std::getenv("FERRULE_METAL_MAX_WORK");
  if (!given || !*given) return;
  char* end = nullptr;
  most_ = std::strtod(given, &end);
  if (*end || !(most_ >= 1e5 && most_ <= 1e18)) {
    fail(Errc::Dispatch, "FERRULE_METAL_MAX_WORK is '", given,
         "'; it must be a number of operations from 1e5 to 1e18");
  }
}

double WorkLimit::of(const Batch& batch, const Command& command, const Word* block) const {
  double nbytes = 0, operations = 0;
  for (const Binding binding : batch.bindings_of(command)) {
    nbytes += static_cast<double>(batch.ranges[binding.range].nbytes);
  }
  if (command.pipeline) {
    const Launch& launch = *reinterpret_cast<const Launch*>(block);
    const Signature& signature = command.pipeline->signature;
    operations = launch.cost ? launch.cost : signature.cost;
    if (!launch.cost && signature.loop_counts) {
      operations = signature.loop_counts->cost_of_thread(block);
    }
    for (const uint64_t threads : launch.threads) operations *= static_cast<double>(threads);
    nbytes = std::min(nbytes, 4 * operations);  // a small kernel may be given a large array
  }
  return std::max(operations + kPerByte * nbytes, most_ / kMostCommands);
}

API_AVAILABLE_END
}  // namespace ferrule::metal
