#include "cuda/graph.h"

namespace ferrule::cuda {

Graph::Graph() {
  GraphHandle graph;
  check(cu.GraphCreate(&graph, 0), "creating a graph");
  graph_.reset(graph);
}

void Graph::add(const LaunchParams& params) {
  Node node;
  check(cu.GraphAddKernelNode(&node, graph_.get(), nullptr, 0, &params.node),
        "adding a kernel to a graph");
  entries_.push_back(
      {node, params.node.function, {params.words, params.words + params.word_count}});
}

void Graph::add(CudaEvent event) {
  Node node;
  check(cu.GraphAddEventRecordNode(&node, graph_.get(), nullptr, 0, event),
        "adding an event to a graph");
  entries_.push_back({node, nullptr, {}});
}

void Graph::add_edge(size_t from, size_t to, bool programmatic) {
  check(cu.GraphAddDependencies(graph_.get(), &entries_[from].node, &entries_[to].node,
                                programmatic ? &kProgrammaticEdge : nullptr, 1),
        "adding an edge to a graph");
}

void Graph::patch(size_t node, const LaunchParams& params) {
  Entry& entry = entries_[node];
  const std::span words(params.words, params.word_count);
  if (entry.function == params.node.function && std::ranges::equal(entry.words, words)) return;
  entry.function = nullptr;  // if the next call fails, the next patch must not be skipped
  check(cu.GraphExecKernelNodeSetParams(exec_.get(), entry.node, &params.node), "patching a graph");
  entry.words.assign(words.begin(), words.end());
  entry.function = params.node.function;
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
