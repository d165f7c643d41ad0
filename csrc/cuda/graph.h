// A CUDA graph whose kernel nodes can be patched between launches.
#pragma once

#include "cuda/kernel.h"

namespace ferrule::cuda {

// Owns a CUgraph and its CUgraphExec. Nodes are numbered from 0 in the order added. Use from one
// thread at a time, with the context current. The methods throw Error if a driver call fails.
class Graph {
 public:
  Graph();

  void add(const LaunchParams& params);
  void add(CudaEvent event);
  // Makes node `to` depend on node `from`. With a `programmatic` edge, `to` may start while `from`
  // is still running, and must itself wait for `from`: see kProgrammaticEdge.
  void add_edge(size_t from, size_t to, bool programmatic);
  // Replaces a node's kernel and arguments, unless they are unchanged. Call it only after the first
  // launch. Launches that are already queued are not affected.
  void patch(size_t node, const LaunchParams& params);
  // The first launch instantiates the graph, so add all nodes and edges before it.
  void launch(Stream stream);

 private:
  // A node, and what it was last set to.
  struct Entry {
    Node node;
    Function function;
    std::vector<Word> words;
  };

  Owned<GraphHandle, &Driver::GraphDestroy> graph_;
  Owned<GraphExec, &Driver::GraphExecDestroy> exec_;
  std::vector<Entry> entries_;
};

}  // namespace ferrule::cuda
