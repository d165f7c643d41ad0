#include "cuda/graph.h"

namespace ferrule::cuda {

Graph::Graph() {
  GraphHandle graph;
  check(cu.GraphCreate(&graph, 0), "creating a graph");
  graph_.reset(graph);
}

void Graph::add(const Call& call) {
  Node node;
  check(cu.GraphAddKernelNode(&node, graph_.get(), nullptr, 0, &call.params),
        "adding a kernel to a graph");
  entries_.push_back({node, call.params.function, {call.words, call.words + call.word_count}});
}

void Graph::add(Marker marker) {
  Node node;
  check(cu.GraphAddEventRecordNode(&node, graph_.get(), nullptr, 0, marker),
        "adding an event to a graph");
  entries_.push_back({node, nullptr, {}});
}

void Graph::order(size_t from, size_t to, bool early) {
  check(cu.GraphAddDependencies(graph_.get(), &entries_[from].node, &entries_[to].node,
                                early ? &kProgrammaticEdge : nullptr, 1),
        "adding an edge to a graph");
}

void Graph::patch(size_t node, const Call& call) {
  Entry& entry = entries_[node];
  const std::span words(call.words, call.word_count);
  if (entry.function == call.params.function && std::ranges::equal(entry.words, words)) return;
  entry.function = nullptr;  // unknown, if the driver refuses
  check(cu.GraphExecKernelNodeSetParams(exec_.get(), entry.node, &call.params), "patching a graph");
  entry.words.assign(words.begin(), words.end());
  entry.function = call.params.function;
}

void Graph::launch(Stream stream) {
  if (!exec_) {
    GraphExec exec;
    check(cu.GraphInstantiateWithFlags(&exec, graph_.get(), 0), "instantiating a graph");
    exec_.reset(exec);
  }
  check(cu.GraphLaunch(exec_.get(), stream), "launching a graph");
}

}  // namespace ferrule::cuda
