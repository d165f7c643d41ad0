#include "cuda/encoder.h"

#include <atomic>

#include "core/schedule/dependencies.h"

namespace ferrule::cuda {
namespace {

// Below the first a plain launch is quicker; above the second a graph takes too much memory.
constexpr size_t kFewestNodes = 2, kMostNodes = 1 << 17;
constexpr size_t kTimedPerGraph = 512;

// Built at the first replay, which has real values for the nodes that vary.
struct Replay final : Prepared {
  explicit Replay(Context owner) : context(owner) {}
  ~Replay() override {
    const Current current(context);
    graph.reset();
  }

  const Context context;
  std::unique_ptr<Graph> graph;
  std::vector<uint32_t> varying;
  std::atomic<bool> built = false;
};

// Work that runs only once is one line on the stream, so levels gain it nothing. Recorded order
// keeps a consumer next to its producer, where level order would interleave independent chains.
const Command& in_stream_order(const Batch& batch, size_t position) {
  return batch.commands[batch.shuffled ? batch.order[position] : position];
}

}  // namespace

std::shared_ptr<Prepared> prepare_graph(Context context, const Batch& batch) {
  const size_t size = batch.commands.size();
  return size < kFewestNodes || size > kMostNodes ? nullptr : std::make_shared<Replay>(context);
}

size_t Encoder::weight(const Submission& submission) {
  const size_t commands = submission.batch->commands.size();
  const auto* replay = static_cast<const Replay*>(submission.prepared.get());
  if (replay && replay->built) return 1 + commands / 16;
  size_t total = commands;
  for (const Submission& inner : submission.batch->indirect) total += weight(inner);
  return total;
}

void Encoder::replay(const Submission& submission) {
  Replay& replay = static_cast<Replay&>(*submission.prepared);
  const std::vector<Command>& commands = submission.batch->commands;
  if (replay.built) {
    for (uint32_t index : replay.varying) {
      replay.graph->patch(index, Call(target_, submission, commands[index]));
    }
    return replay.graph->launch(stream_);
  }
  replay.graph = std::make_unique<Graph>();
  replay.varying.clear();
  for (uint32_t index = 0; index < commands.size(); ++index) {
    replay.graph->add(Call(target_, submission, commands[index]));
    if (commands[index].varies) replay.varying.push_back(index);
  }
  const auto predecessors = find_predecessors(*submission.batch);
  for (uint32_t index = 0; index < commands.size(); ++index) {
    // The programmatic wait is documented for one kernel ahead, so a join takes ordinary edges.
    const bool early =
        predecessors[index].size() == 1 && Call::may_start_early(target_, commands[index]);
    for (uint32_t earlier : predecessors[index]) replay.graph->order(earlier, index, early);
  }
  replay.graph->launch(stream_);
  replay.built = true;
}

void Encoder::launch(const Submission& submission, const Command& command) {
  const Call call(target_, submission, command);
  const LaunchConfig config{call.params.geometry, stream_, &kProgrammaticLaunch,
                            Call::may_start_early(target_, command)};
  check(cu.LaunchKernelEx(&config, call.params.function, call.params.arguments, nullptr),
        "launching a kernel");
}

void Encoder::launch_chain(const Submission& submission, size_t first, size_t length,
                           std::unique_ptr<Graph>& chain) {
  auto fresh = chain ? nullptr : std::make_unique<Graph>();
  for (size_t node = 0; node < length; ++node) {
    const Call call(target_, submission, in_stream_order(*submission.batch, first + node));
    fresh ? fresh->add(call) : chain->patch(node, call);
    if (fresh && node) fresh->order(node - 1, node, target_.programmatic);
  }
  (fresh ? fresh : chain)->launch(stream_);
  if (fresh) chain = std::move(fresh);
}

void Encoder::encode_run(const Submission& submission, size_t first, size_t end) {
  for (size_t size = kChainLengths; size-- > 0;) {
    for (const size_t length = kShortestChain << size; end - first >= length; first += length) {
      launch_chain(submission, first, length, chains_[size]);
    }
  }
  for (; first < end; ++first) launch(submission, in_stream_order(*submission.batch, first));
}

void Encoder::encode(const Submission& submission) {
  if (submission.prepared) return replay(submission);
  const Batch& batch = *submission.batch;
  size_t run_start = 0;
  for (size_t position = 0; position < batch.commands.size(); ++position) {
    const Command& command = in_stream_order(batch, position);
    const bool is_indirect = command.kind == Command::Kind::Indirect;
    if (!is_indirect && Call::may_start_early(target_, command) == target_.programmatic) continue;
    encode_run(submission, run_start, position);
    is_indirect ? encode(batch.indirect[command.first_word]) : launch(submission, command);
    run_start = position + 1;
  }
  encode_run(submission, run_start, batch.commands.size());
}

// In a graph, so that the gaps between the host's launches are not counted as the kernels' time.
std::vector<OwnedMarker> Encoder::encode_timed(const Submission& submission) {
  std::vector<OwnedMarker> markers;
  const Batch& batch = *submission.batch;
  for (size_t first = 0; first < batch.order.size(); first += kTimedPerGraph) {
    Graph graph;
    size_t nodes = 0;
    for (size_t at = first; at < std::min(first + kTimedPerGraph, batch.order.size()); ++at) {
      graph.add(markers.emplace_back(make_marker(0)).get());
      graph.add(Call(target_, submission, batch.commands[batch.order[at]]));
      graph.add(markers.emplace_back(make_marker(0)).get());
      nodes += 3;
    }
    for (size_t node = 1; node < nodes; ++node) graph.order(node - 1, node, false);
    graph.launch(stream_);
  }
  return markers;
}

}  // namespace ferrule::cuda
