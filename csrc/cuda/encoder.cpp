#include "cuda/encoder.h"

#include <atomic>

#include "core/dependencies.h"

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

void Encoder::launch_chain(const Submission& submission, Indices run,
                           std::unique_ptr<Graph>& chain) {
  auto fresh = chain ? nullptr : std::make_unique<Graph>();
  for (size_t node = 0; node < run.size(); ++node) {
    const Call call(target_, submission, submission.batch->commands[run[node]]);
    fresh ? fresh->add(call) : chain->patch(node, call);
    if (fresh && node) fresh->order(node - 1, node, target_.programmatic);
  }
  (fresh ? fresh : chain)->launch(stream_);
  if (fresh) chain = std::move(fresh);
}

void Encoder::encode_run(const Submission& submission, Indices run) {
  for (size_t size = kChainLengths; size-- > 0;) {
    for (const size_t length = kShortestChain << size; run.size() >= length;
         run = run.subspan(length)) {
      launch_chain(submission, run.first(length), chains_[size]);
    }
  }
  for (uint32_t index : run) launch(submission, submission.batch->commands[index]);
}

void Encoder::encode(const Submission& submission) {
  if (submission.prepared) return replay(submission);
  const Batch& batch = *submission.batch;
  const auto breaks_chain = [&](uint32_t index) {
    const Command& command = batch.commands[index];
    return command.kind == Command::Kind::Indirect ||
           Call::may_start_early(target_, command) != target_.programmatic;
  };
  for (Indices rest = batch.order;;) {
    const size_t length = std::ranges::find_if(rest, breaks_chain) - rest.begin();
    encode_run(submission, rest.first(length));
    if (length == rest.size()) return;
    const Command& command = batch.commands[rest[length]];
    command.kind == Command::Kind::Indirect ? encode(batch.indirect[command.first_word])
                                            : launch(submission, command);
    rest = rest.subspan(length + 1);
  }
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
