// A kernel's condition on the number of elements bound to an array.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ferrule {

struct Predicate {
  // Whether the count, or its remainder if `modulus` is not 0, is from `low` to `high`. The answer
  // picks a later test. Arriving just past the last one accepts; any further refuses.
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
