// A CUDA graph whose kernel nodes can be patched between launches.
#pragma once

#include "cuda/kernel.h"

namespace ferrule::cuda {

// Nodes are numbered as they are added. The context must be current.
class Graph {
 public:
  Graph();

  void add(const LaunchParams& params);
  void add(CudaEvent event);
  // If `early`, `to` starts as soon as `from` lets it, and itself waits for `from` to end.
  void add_edge(size_t from, size_t to, bool programmatic);
  // Only after the first launch. Launches that are already queued keep what they had.
  void patch(size_t node, const LaunchParams& params);
  void launch(Stream stream);

 private:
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
