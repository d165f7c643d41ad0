#include "core/schedule/dependencies.h"

#include <algorithm>
#include <bitset>
#include <map>
#include <optional>

namespace ferrule {
namespace {

using Graph = std::vector<std::vector<uint32_t>>;

constexpr size_t kWindow = 1024;          // how many commands back transitive edges are looked for
constexpr size_t kStepsPerCommand = 256;  // the search's budget, beyond which it gives a chain

// The last writer and the later readers of each run of bytes. A command is identified by its index
// in the order of use.
class Users {
 public:
  // Adds the earlier commands that conflict with this use to `found`. Returns the steps spent.
  size_t use(const Range& range, bool writes, uint32_t command, std::vector<uint32_t>& found) {
    steps_ = 0;
    const auto first = cut(range.begin()), last = cut(range.end());
    for (auto at = first; at != last; ++at, ++steps_) {
      Run& run = at->second;
      if (run.writer) found.push_back(*run.writer);
      if (writes) found.insert(found.end(), run.readers.begin(), run.readers.end());
      if (!writes) run.readers.push_back(command);
    }
    if (writes) {
      first->second = {command, {}};
      runs_.erase(std::next(first), last);
    }
    return steps_;
  }

  // 1 + the last command that wrote any of the range, or 0 if none did.
  uint32_t after_last_writer(const Range& range) const {
    uint32_t after = 0;
    for (auto at = std::prev(runs_.upper_bound(range.begin()));
         at != runs_.end() && at->first < range.end(); ++at) {
      if (at->second.writer) after = std::max(after, *at->second.writer + 1);
    }
    return after;
  }

 private:
  struct Run {
    std::optional<uint32_t> writer;
    std::vector<uint32_t> readers;  // since that writer
  };

  // The run that begins at `address`, made by splitting a run if need be.
  std::map<uint64_t, Run>::iterator cut(uint64_t address) {
    const auto holder = std::prev(runs_.upper_bound(address));
    if (holder->first == address) return holder;
    steps_ += holder->second.readers.size();
    return runs_.emplace_hint(std::next(holder), address, holder->second);
  }

  std::map<uint64_t, Run> runs_{{0, {}}};  // by first address; each ends where the next begins
  size_t steps_ = 0;
};

Graph chain(const Batch& batch) {
  Graph graph(batch.order.size());
  for (size_t at = 1; at < graph.size(); ++at) graph[batch.order[at]] = {batch.order[at - 1]};
  return graph;
}

bool reads_early(const Command& command) {
  return command.pipeline &&
         std::ranges::any_of(command.pipeline->signature.parameters, &Parameter::read_early);
}

}  // namespace

Graph find_predecessors(const Batch& batch) {
  if (batch.has_order_flags) return chain(batch);
  Graph graph(batch.order.size());
  Users users;
  // A ring buffer with an entry for each recent command. Bit d says that the command depends,
  // perhaps transitively, on the command d places before it.
  std::vector<std::bitset<kWindow>> ancestors(std::min(kWindow, graph.size()));
  std::vector<uint32_t> found;
  size_t steps = 0;
  for (uint32_t at = 0; at < graph.size(); ++at) {
    const uint32_t index = batch.order[at];
    found.clear();
    for (const auto [id, writes] : batch.bindings_of(batch.commands[index])) {
      const Range& range = batch.ranges[id];
      if (range.nbytes) steps += users.use(range, writes, at, found);
    }
    if (steps > kStepsPerCommand * graph.size()) return chain(batch);

    std::ranges::sort(found, std::greater());
    found.erase(std::unique(found.begin(), found.end()), found.end());
    auto& mine = ancestors[at % kWindow].reset().set(0);
    for (uint32_t earlier : found) {
      const size_t distance = at - earlier;
      if (distance < kWindow) {
        if (mine[distance]) continue;
        mine |= ancestors[earlier % kWindow] << distance;
      }
      graph[index].push_back(batch.order[earlier]);
    }
  }
  return graph;
}

std::vector<uint32_t> find_early_hazards(const Batch& batch, bool as_recorded) {
  if (std::ranges::none_of(batch.commands, reads_early)) return {};
  std::vector<uint32_t> hazards(batch.commands.size()), unused;
  Users writers;
  for (uint32_t at = 0; at < hazards.size(); ++at) {
    const Command& command = batch.commands[as_recorded ? at : batch.order[at]];
    const std::span<const Binding> bindings = batch.bindings_of(command);
    if (command.pipeline) {
      auto binding = bindings.begin();
      for (const Parameter& parameter : command.pipeline->signature.parameters) {
        if (!parameter.is_array()) continue;
        const Range& range = batch.ranges[binding++->range];
        if (!parameter.read_early || !range.nbytes) continue;
        hazards[at] = std::max(hazards[at], writers.after_last_writer(range));
      }
    }
    for (const auto [id, writes] : bindings) {
      if (writes && batch.ranges[id].nbytes) writers.use(batch.ranges[id], true, at, unused);
    }
    unused.clear();
  }
  return hazards;
}

}  // namespace ferrule
