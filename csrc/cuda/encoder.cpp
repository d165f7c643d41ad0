#include "cuda/encoder.h"

#include <atomic>

#include "core/schedule/dependencies.h"

namespace ferrule::cuda {
namespace {

// With fewer than kMinNodes commands a plain launch is quicker. With more than kMaxNodes a graph
// takes too much memory.
constexpr size_t kMinNodes = 2, kMaxNodes = 1 << 17;
constexpr size_t kTimedPerGraph = 512;

// A prepared batch's graph. It is built at the first replay, since a node that a Param reaches
// needs real values.
struct Replay final : Prepared {
  explicit Replay(Context owner) : context(owner) {}
  ~Replay() override {
    const ContextScope scope(context);
    graph.reset();
  }

  const Context context;
  std::unique_ptr<Graph> graph;
  std::vector<uint32_t> varying;  // the nodes that a Param reaches, patched at each replay
  std::atomic<bool> built = false;
};

// The order in which one-shot work is launched. It runs serially, so sorting by level would add no
// concurrency. Recorded order keeps a consumer right after its producer, where level order would
// interleave independent work. A shuffled batch keeps its shuffled order.
const Command& in_stream_order(const Batch& batch, size_t position) {
  return batch.commands[batch.shuffled ? batch.order[position] : position];
}

}  // namespace

std::shared_ptr<Prepared> prepare_graph(Context context, const Batch& batch) {
  const size_t size = batch.commands.size();
  return size < kMinNodes || size > kMaxNodes ? nullptr : std::make_shared<Replay>(context);
}

size_t Encoder::queue_entries(const Submission& submission) {
  const size_t commands = submission.batch->commands.size();
  const auto* replay = static_cast<const Replay*>(submission.prepared.get());
  // An estimate: a built graph counts as one entry, and one more for every 16 of its nodes.
  if (replay && replay->built) return 1 + commands / 16;
  size_t total = commands;
  for (const Submission& inner : submission.batch->indirect) total += queue_entries(inner);
  return total;
}

void Encoder::replay(const Submission& submission) {
  Replay& replay = static_cast<Replay&>(*submission.prepared);
  const std::vector<Command>& commands = submission.batch->commands;
  if (replay.built) {
    for (uint32_t index : replay.varying) {
      replay.graph->patch(index, LaunchParams(target_, submission, commands[index]));
    }
    return replay.graph->launch(stream_);
  }
  replay.graph = std::make_unique<Graph>();
  replay.varying.clear();
  for (uint32_t index = 0; index < commands.size(); ++index) {
    replay.graph->add(LaunchParams(target_, submission, commands[index]));
    if (commands[index].varies) replay.varying.push_back(index);
  }
  const auto predecessors = find_predecessors(*submission.batch);
  for (uint32_t index = 0; index < commands.size(); ++index) {
    // griddepcontrol.wait is documented only for a single predecessor, so a node with several gets
    // ordinary edges.
    const bool programmatic =
        predecessors[index].size() == 1 && LaunchParams::may_start_early(target_, commands[index]);
    for (uint32_t earlier : predecessors[index]) {
      replay.graph->add_edge(earlier, index, programmatic);
    }
  }
  replay.graph->launch(stream_);
  replay.built = true;
}

void Encoder::launch(const Submission& submission, const Command& command) {
  const LaunchParams params(target_, submission, command);
  const LaunchConfig config{params.node.geometry, stream_, &kProgrammaticLaunch,
                            LaunchParams::may_start_early(target_, command)};
  check(cu.LaunchKernelEx(&config, params.node.function, params.node.arguments, nullptr),
        "launching a kernel");
}

void Encoder::launch_chain(const Submission& submission, size_t first, size_t length,
                           std::unique_ptr<Graph>& chain) {
  const Batch& batch = *submission.batch;
  if (chain) {
    for (size_t node = 0; node < length; ++node) {
      chain->patch(node, LaunchParams(target_, submission, in_stream_order(batch, first + node)));
    }
    chain->launch(stream_);
    return;
  }
  auto graph = std::make_unique<Graph>();
  for (size_t node = 0; node < length; ++node) {
    graph->add(LaunchParams(target_, submission, in_stream_order(batch, first + node)));
    if (node > 0) graph->add_edge(node - 1, node, target_.programmatic);
  }
  graph->launch(stream_);
  chain = std::move(graph);
}

// Launches the commands at positions [first, end) in chains, longest first, and the rest one by
// one.
void Encoder::launch_range(const Submission& submission, size_t first, size_t end) {
  for (size_t index = kChainLengths; index-- > 0;) {
    const size_t length = kShortestChain << index;
    for (; end - first >= length; first += length) {
      launch_chain(submission, first, length, chains_[index]);
    }
  }
  for (; first < end; ++first) launch(submission, in_stream_order(*submission.batch, first));
}

void Encoder::encode(const Submission& submission) {
  if (submission.prepared) return replay(submission);
  const Batch& batch = *submission.batch;
  size_t range_start = 0;
  for (size_t position = 0; position < batch.commands.size(); ++position) {
    const Command& command = in_stream_order(batch, position);
    const bool is_indirect = command.kind == Command::Kind::Indirect;
    // A chain's edges are programmatic wherever the GPU supports that. A kernel that does not wait
    // for its predecessor itself cannot be in such a chain.
    const bool fits_chain =
        !is_indirect && LaunchParams::may_start_early(target_, command) == target_.programmatic;
    if (fits_chain) continue;
    launch_range(submission, range_start, position);
    if (is_indirect) {
      encode(batch.indirect[command.first_word]);
    } else {
      launch(submission, command);
    }
    range_start = position + 1;
  }
  launch_range(submission, range_start, batch.commands.size());
}

// Uses graphs, so that the gaps between the host's launches are not counted as kernel time.
std::vector<OwnedEvent> Encoder::encode_timed(const Submission& submission) {
  std::vector<OwnedEvent> events;
  const Batch& batch = *submission.batch;
  for (size_t first = 0; first < batch.order.size(); first += kTimedPerGraph) {
    Graph graph;
    size_t nodes = 0;
    for (size_t at = first; at < std::min(first + kTimedPerGraph, batch.order.size()); ++at) {
      graph.add(events.emplace_back(make_event(0)).get());
      graph.add(LaunchParams(target_, submission, batch.commands[batch.order[at]]));
      graph.add(events.emplace_back(make_event(0)).get());
      nodes += 3;
    }
    for (size_t node = 1; node < nodes; ++node) graph.add_edge(node - 1, node, false);
    graph.launch(stream_);
  }
  return events;
}

}  // namespace ferrule::cuda
