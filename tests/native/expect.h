#pragma once

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>

namespace ferrule {

inline void expect(bool condition, std::string_view otherwise) {
  if (condition) return;
  std::fprintf(stderr, "%.*s\n", int(otherwise.size()), otherwise.data());
  std::_Exit(1);
}

// Whether `holds()` becomes true within a few seconds. A device's monitor thread may hold the last
// reference to the device, so memory is not always freed by the time that a test drops its own.
template <class Condition>
bool soon(Condition holds) {
  for (int turn = 0; turn < 50'000 && !holds(); ++turn) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return holds();
}

}  // namespace ferrule
