// Puts submissions on the stream. A plain launch costs the driver about 3 µs and patching a graph's
// node a tenth of that, so all but the shortest work goes through graphs.
#pragma once

#include <array>

#include "cuda/graph.h"

namespace ferrule::cuda {

// A tape or an ICB range, as a graph with its true dependencies.
std::shared_ptr<Prepared> prepare_graph(Context context, const Batch& batch);

// For one thread at a time, with the context current.
class Encoder {
 public:
  Encoder(const LaunchTarget& target, Stream stream) : target_(target), stream_(stream) {}

  // About how many entries of the driver's queue the work takes. When that is full, launches block.
  static size_t queue_entries(const Submission& submission);
  void encode(const Submission& submission);
  // Runs the commands one by one, with a marker before and after each.
  std::vector<OwnedEvent> encode_timed(const Submission& submission);

 private:
  static constexpr size_t kShortestChain = 8, kChainLengths = 4;

  void replay(const Submission& submission);
  void launch_range(const Submission& submission, size_t first, size_t end);
  void launch_chain(const Submission& submission, size_t first, size_t length,
                    std::unique_ptr<Graph>& chain);
  void launch(const Submission& submission, const Command& command);

  const LaunchTarget& target_;
  const Stream stream_;
  // Straight lines of 8, 16, 32 and 64 nodes, which work that runs only once is patched into.
  std::array<std::unique_ptr<Graph>, kChainLengths> chains_;
};

}  // namespace ferrule::cuda
