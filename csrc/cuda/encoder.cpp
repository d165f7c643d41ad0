#include "cuda/encoder.h"

#include <atomic>
#include <utility>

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
  explicit Replay(Context owner) : context(owner) { follows_moves = true; }
  ~Replay() override {
    const ContextScope scope(context);
    graph.reset();
  }

  const Context context;
  std::unique_ptr<Graph> graph;
  std::vector<uint32_t> varying;    // the nodes that a Param reaches, patched at each replay
  std::vector<Word> values;         // the Submission::values that those nodes have
  std::vector<uint32_t> revisions;  // the Batch::revisions that the nodes have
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

void Encoder::add_edges(Graph& graph, const Batch& batch) const {
  const auto predecessors = find_predecessors(batch);
  const auto hazards = find_early_hazards(batch, false);
  // For each command, where its run of programmatic edges starts in Batch::order. When the command
  // starts, those of its ancestors that come before that place have ended.
  std::vector<uint32_t> run_starts(batch.order.size());
  for (uint32_t at = 0; at < batch.order.size(); ++at) {
    const uint32_t index = batch.order[at];
    const std::vector<uint32_t>& earlier = predecessors[index];
    // griddepcontrol.wait is documented only for a single predecessor, so a node with several gets
    // ordinary edges.
    const bool programmatic = earlier.size() == 1 &&
                              LaunchParams::may_start_early(target_, batch.commands[index]) &&
                              (hazards.empty() || hazards[at] <= run_starts[earlier[0]]);
    run_starts[index] = programmatic ? run_starts[earlier[0]] : at;
    for (uint32_t from : earlier) graph.add_edge(from, index, programmatic);
  }
}

void Encoder::replay(const Submission& submission) {
  Replay& replay = static_cast<Replay&>(*submission.prepared);
  const std::vector<Command>& commands = submission.batch->commands;
  const auto revision_of = [&all = submission.batch->revisions](uint32_t index) {
    return all.empty() ? 0 : all[index];
  };
  if (replay.built) {
    const bool ever_moved = !submission.batch->revisions.empty() || !replay.revisions.empty();
    if (ever_moved) replay.revisions.resize(commands.size());
    for (uint32_t index = 0; index < replay.revisions.size(); ++index) {
      if (replay.revisions[index] == revision_of(index)) continue;
      if (commands[index].varies) replay.values.clear();  // the node is about to differ from them
      replay.graph->patch(index, LaunchParams(target_, submission, commands[index]));
      replay.revisions[index] = revision_of(index);
    }
    // If a patch throws, `values` is left empty, and the next replay patches every node.
    const std::vector<Word> before = std::exchange(replay.values, {});
    for (uint32_t index : replay.varying) {
      const Command& command = commands[index];
      const Word* const block = submission.block(command);
      const bool is_same =
          !before.empty() &&
          std::equal(block, block + command.pipeline->signature.words, &before[command.first_word]);
      if (!is_same) replay.graph->patch(index, LaunchParams(target_, submission, command));
    }
    replay.values = submission.values;
    return replay.graph->launch(stream_);
  }
  replay.graph = std::make_unique<Graph>();
  replay.varying.clear();
  for (uint32_t index = 0; index < commands.size(); ++index) {
    replay.graph->add(LaunchParams(target_, submission, commands[index]));
    if (commands[index].varies) replay.varying.push_back(index);
  }
  add_edges(*replay.graph, *submission.batch);
  replay.graph->launch(stream_);
  replay.values = submission.values;
  replay.revisions = submission.batch->revisions;
  replay.built = true;
}

void Encoder::launch(const Submission& submission, const Command& command, bool programmatic) {
  const LaunchParams params(target_, submission, command);
  const LaunchConfig config{params.node.geometry, stream_, &kProgrammaticLaunch, programmatic};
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
// one. A submission's first command never starts early, since another's writes are not tracked.
void Encoder::launch_range(const Submission& submission, size_t first, size_t end) {
  for (size_t index = uses_graphs_ ? kChainLengths : 0; index-- > 0;) {
    const size_t length = kShortestChain << index;
    for (; end - first >= length; first += length) {
      launch_chain(submission, first, length, chains_[index]);
    }
  }
  for (; first < end; ++first) {
    launch(submission, in_stream_order(*submission.batch, first),
           target_.programmatic && first > 0);
  }
}

void Encoder::encode(const Submission& submission) {
  if (submission.prepared && uses_graphs_) return replay(submission);
  const Batch& batch = *submission.batch;
  const auto hazards = find_early_hazards(batch, !batch.shuffled);
  size_t range_start = 0, ended = 0;  // the first `ended` commands end before any other starts
  for (size_t position = 0; position < batch.commands.size(); ++position) {
    const Command& command = in_stream_order(batch, position);
    const bool is_indirect = command.kind == Command::Kind::Indirect;
    const bool starts_early = !is_indirect && LaunchParams::may_start_early(target_, command) &&
                              (hazards.empty() || hazards[position] <= ended);
    // A chain's edges are programmatic wherever the GPU supports that, and its nodes have no
    // clusters.
    if (!is_indirect && starts_early == target_.programmatic && !Kernel::has_clusters(command)) {
      continue;
    }
    launch_range(submission, range_start, position);
    if (is_indirect) {
      encode(batch.indirect[command.first_word]);
    } else {
      launch(submission, command, starts_early && position > 0);
      if (!starts_early) ended = position;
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
