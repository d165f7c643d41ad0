// Address ranges that may overlap one another.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <variant>

namespace ferrule {

// An interval tree, built as a treap that is keyed by where each interval begins. Each node points
// to the interval of its subtree that ends last. A call takes O(log n), however intervals overlap.
template <class Value = std::monostate>
class IntervalTree {
 public:
  using Key = std::pair<uint64_t, uint64_t>;  // where the interval begins, and a unique number
  struct Interval {
    Key key;
    uint64_t end;
    Value value;
  };

  Key insert(uint64_t begin, uint64_t end, Value value = {}) {
    const Key key{begin, ++last_id_};
    Tree node(new Node{{key, end, std::move(value)}, scramble(key.second)});
    auto [low, high] = split(std::move(root_), key);
    root_ = join(join(std::move(low), measured(std::move(node))), std::move(high));
    return key;
  }

  // Does nothing if the interval is gone already.
  void erase(Key key) noexcept {
    auto [low, rest] = split(std::move(root_), key);
    root_ = join(std::move(low), split(std::move(rest), {key.first, key.second + 1}).second);
  }

  // Of the intervals that begin at or below `address`, the one that ends last, or null.
  const Interval* furthest_from(uint64_t address) const {
    const Interval* best = nullptr;
    for (const Node* node = root_.get(); node;) {
      if (node->key.first > address) {
        node = node->low.get();
        continue;
      }
      best = further(further(best, node), furthest_in(node->low));
      node = node->high.get();
    }
    return best;
  }

  // Calls `visit(value)` for each interval that overlaps [begin, end), at O(log n) for each.
  template <class Visit>
  void for_each_in(uint64_t begin, uint64_t end, Visit visit) const {
    walk(root_, begin, end, visit);
  }

 private:
  struct Node;
  using Tree = std::unique_ptr<Node>;
  struct Node : Interval {
    uint64_t priority;
    Tree low = {}, high = {};
    const Interval* furthest = nullptr;
  };

  // A hash, which gives the treap its pseudo-random priorities.
  static uint64_t scramble(uint64_t bits) {
    for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 29) * 0x9E3779B97F4A7C15;
    return bits;
  }
  static const Interval* further(const Interval* a, const Interval* b) {
    return !a || (b && b->end > a->end) ? b : a;
  }
  static const Interval* furthest_in(const Tree& tree) { return tree ? tree->furthest : nullptr; }
  // Recomputes the root's `furthest`, after its children have changed.
  static Tree measured(Tree tree) {
    tree->furthest = further(further(tree.get(), furthest_in(tree->low)), furthest_in(tree->high));
    return tree;
  }

  template <class Visit>
  static void walk(const Tree& tree, uint64_t begin, uint64_t end, Visit& visit) {
    if (!tree || tree->furthest->end <= begin) return;
    walk(tree->low, begin, end, visit);
    if (tree->key.first >= end) return;
    if (tree->end > begin) visit(tree->value);
    walk(tree->high, begin, end, visit);
  }

  // Returns a tree of the keys below `key`, and a tree of the remaining keys.
  static std::pair<Tree, Tree> split(Tree tree, Key key) {
    if (!tree) return {};
    if (tree->key < key) {
      auto [low, high] = split(std::move(tree->high), key);
      tree->high = std::move(low);
      return {measured(std::move(tree)), std::move(high)};
    }
    auto [low, high] = split(std::move(tree->low), key);
    tree->low = std::move(high);
    return {std::move(low), measured(std::move(tree))};
  }

  static Tree join(Tree low, Tree high) {
    if (!low || !high) return std::move(low ? low : high);
    if (low->priority > high->priority) {
      low->high = join(std::move(low->high), std::move(high));
      return measured(std::move(low));
    }
    high->low = join(std::move(low), std::move(high->low));
    return measured(std::move(high));
  }

  Tree root_;
  uint64_t last_id_ = 0;
};

}  // namespace ferrule
