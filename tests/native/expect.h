#pragma once

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>

namespace ferrule {

inline void expect(bool held, std::string_view otherwise) {
  if (held) return;
  std::fprintf(stderr, "%.*s\n", int(otherwise.size()), otherwise.data());
  std::_Exit(1);
}

// A device's own thread may be the last to let go of it, so what it frees is not gone at once.
template <class Condition>
bool soon(Condition holds) {
  for (int turn = 0; turn < 50'000 && !holds(); ++turn) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return holds();
}

}  // namespace ferrule
