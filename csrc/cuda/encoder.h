// Puts submissions on the stream. A plain launch costs the driver about 3 µs, and patching a graph
// node a tenth of that, so all but the shortest work runs as CUDA graphs:
//
// - A tape, or a range of an indirect command buffer, gets a graph of its own.
// - One-shot work is patched into "chains": cached graphs whose nodes form a straight line.
#pragma once

#include <array>

#include "cuda/graph.h"

namespace ferrule::cuda {

// Backend::prepare. The result will hold a graph whose edges are the batch's true dependencies. It
// is null if the batch is too short or too long for a graph, and the batch then runs as one-shot
// work.
std::shared_ptr<Prepared> prepare_graph(Context context, const Batch& batch);

// Use from one thread at a time, with the context current. If a driver call fails, the methods
// throw Error, and part of the submission may be on the stream already.
class Encoder {
 public:
  Encoder(const LaunchTarget& target, Stream stream) : target_(target), stream_(stream) {}
  // An encoder for a stream that is being captured, where no graph can be launched.
  static Encoder without_graphs(const LaunchTarget& target, Stream stream) {
    Encoder encoder(target, stream);
    encoder.uses_graphs_ = false;
    return encoder;
  }

  Stream stream() const { return stream_; }
  // The caller must order `stream` after the work that was encoded so far.
  void set_stream(Stream stream) { stream_ = stream; }

  // Estimates how many entries of the driver's launch queue the submission takes. Launches block
  // when that queue is full.
  static size_t queue_entries(const Submission& submission);
  void encode(const Submission& submission);
  // Runs the commands one at a time. Returns two events for each command, recorded before and after
  // it, in the order of Batch::order.
  std::vector<OwnedEvent> encode_timed(const Submission& submission);

 private:
  static constexpr size_t kShortestChain = 8, kChainLengths = 4;

  void add_edges(Graph& graph, const Batch& batch) const;
  void replay(const Submission& submission);
  void launch_range(const Submission& submission, size_t first, size_t end);
  void launch_chain(const Submission& submission, size_t first, size_t length,
                    std::unique_ptr<Graph>& chain);
  void launch(const Submission& submission, const Command& command, bool programmatic);

  const LaunchTarget& target_;
  Stream stream_;
  bool uses_graphs_ = true;
  // The chains of 8, 16, 32 and 64 nodes, each built at its first use.
  std::array<std::unique_ptr<Graph>, kChainLengths> chains_;
};

}  // namespace ferrule::cuda
