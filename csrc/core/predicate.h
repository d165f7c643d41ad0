// A kernel's condition on the number of elements bound to an array.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ferrule {

struct Predicate {
  enum class Op : uint8_t { Between, Remainder, And, Or, Not };
  struct Term {
    Op op;
    uint64_t a, b;
  };

  std::vector<Term> postfix;  // empty if any count will do
  std::string text;

  bool accepts(uint64_t count) const {
    std::vector<bool> stack;
    const auto pop = [&] {
      const bool top = stack.back();
      stack.pop_back();
      return top;
    };
    for (const auto [op, a, b] : postfix) {
      switch (op) {
        case Op::Between: stack.push_back(a <= count && count <= b); break;
        case Op::Remainder: stack.push_back(a != 0 && count % a == b); break;
        case Op::And: stack.push_back(int(pop()) + int(pop()) == 2); break;
        case Op::Or: stack.push_back(int(pop()) + int(pop()) != 0); break;
        case Op::Not: stack.push_back(!pop()); break;
      }
    }
    return stack.empty() || stack.back();
  }
};

}  // namespace ferrule
