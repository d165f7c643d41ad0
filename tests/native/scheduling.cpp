// The scheduler, its level map and the dependency graph, each against brute force.
#include <bitset>
#include <random>

#include "core/base/error.h"
#include "core/schedule/dependencies.h"
#include "core/schedule/scheduler.h"
#include "expect.h"

namespace ferrule {
namespace {

constexpr uint32_t kCommands = 100;

// The seeds with 8192 bytes grow the B-tree to a depth of four.
void level_map_matches_an_array(uint64_t seed) {
  std::mt19937_64 random(seed);
  LevelMap map;
  std::vector<Levels> bytes(seed % 40 ? 16 << seed % 6 : 8192);
  for (uint32_t step = 0; step < std::max<size_t>(200, bytes.size()); ++step) {
    const uint64_t begin = random() % bytes.size();
    const uint64_t end = begin + 1 + random() % (1 + ((bytes.size() - begin - 1) >> random() % 12));
    const std::span<Levels> range(&bytes[begin], end - begin);
    Levels expected;
    for (const Levels& byte : range) expected.raise(byte);
    const Levels seen = map.highest(begin, end);
    expect(seen.to_read == expected.to_read && seen.to_write == expected.to_write,
           concat("the level map is wrong at step ", step, " of seed ", seed));
    if (random() % 2) continue;
    // The levels rise with `step`, or the first few updates would mask all later updates.
    const Levels levels{step + uint32_t(random() % 100), step + uint32_t(random() % 100)};
    map.raise(begin, end, levels);
    for (Levels& byte : range) byte.raise(levels);
  }
}

Batch random_batch(uint64_t seed) {
  std::mt19937_64 random(seed);
  const size_t nbytes = 64 << seed % 6, longest = nbytes >> seed % 4 * 2;
  const auto buffer = std::make_shared<Buffer>();
  buffer->memory.address = 4096;
  Batch batch;
  for (uint32_t index = 0; index < kCommands; ++index) {
    Command& command = batch.commands.emplace_back();
    command.first_binding = uint32_t(batch.bindings.size());
    command.binding_count = uint8_t(random() % 4);
    for (int slot = 0; slot < command.binding_count; ++slot) {
      if (batch.ranges.empty() || random() % 2) {
        const size_t length = random() % (longest + 1);
        batch.ranges.push_back({{buffer, random() % (nbytes - length + 1), length}});
      }
      const Binding binding{uint32_t(random() % batch.ranges.size()), random() % 3 == 0};
      batch.ranges[binding.range].written |= binding.writes;
      batch.bindings.push_back(binding);
    }
  }
  return batch;
}

bool conflict(const Batch& batch, const Command& a, const Command& b) {
  for (const Binding x : batch.bindings_of(a)) {
    for (const Binding y : batch.bindings_of(b)) {
      if ((x.writes || y.writes) && batch.ranges[x.range].overlaps(batch.ranges[y.range])) {
        return true;
      }
    }
  }
  return false;
}

void schedule_matches_brute_force(uint64_t seed) {
  Batch batch = random_batch(seed);
  Scheduler().finish(batch, seed % 2 * seed);
  const auto predecessors = find_predecessors(batch);
  std::vector<std::bitset<kCommands>> ancestors(kCommands);
  for (const uint32_t index : batch.order) {
    for (const uint32_t before : predecessors[index]) {
      (ancestors[index] |= ancestors[before]).set(before);
    }
  }

  const std::string where = concat(" with seed ", seed);
  std::vector<uint32_t> depth(kCommands);
  for (uint32_t later = 0; later < kCommands; ++later) {
    for (uint32_t earlier = 0; earlier < later; ++earlier) {
      if (!conflict(batch, batch.commands[earlier], batch.commands[later])) continue;
      depth[later] = std::max(depth[later], depth[earlier] + 1);
      expect(ancestors[later][earlier], "the graph leaves a conflict unordered" + where);
    }
    expect(batch.commands[later].level == depth[later], "a level is not the lowest" + where);
  }
  expect(batch.barriers == std::ranges::max(depth), "wrong number of barriers" + where);
  expect(std::ranges::is_sorted(batch.order, {}, [&](uint32_t index) { return depth[index]; }),
         "the order is not by level" + where);
}

}  // namespace
}  // namespace ferrule

int main() {
  for (uint64_t seed = 0; seed < 240; ++seed) {
    ferrule::level_map_matches_an_array(seed);
    ferrule::schedule_matches_brute_force(seed);
  }
}
