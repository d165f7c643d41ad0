// A kernel's condition on the number of elements bound to an array.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ferrule {

struct Predicate {
  // One branch of a small program. It tests whether the count (modulo `modulus`, unless that is 0)
  // is from `low` to `high`, and jumps forward to the test at index `if_true` or `if_false`. A jump
  // to `tests.size()` accepts the count, and a jump beyond that refuses it.
  struct Test {
    uint64_t modulus, low, high, if_true, if_false;
  };

  std::vector<Test> tests;
  std::string text;

  bool accepts(uint64_t count) const {
    uint64_t at = 0;
    while (at < tests.size()) {
      const Test& test = tests[at];
      const uint64_t value = test.modulus ? count % test.modulus : count;
      at = test.low <= value && value <= test.high ? test.if_true : test.if_false;
    }
    return at == tests.size();
  }
};

}  // namespace ferrule
