#include "controls.h"

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "metal_sim.h"

namespace sim {

Controls controls;

void violation(const std::string& message) {
  std::fprintf(stderr, "Metal rule broken: %s\n", message.c_str());
  std::abort();
}

namespace {

std::atomic<long>& control(std::string_view wanted) {
#define X(name, initial) \
  if (wanted == #name) return controls.name;
  METAL_SIM_CONTROLS(X)
#undef X
  violation(text("the stand-in has no control called ", wanted));
}

[[gnu::constructor]] void read_environment() {
  const char* settings = std::getenv("METAL_SIM");
  std::istringstream in(settings ? settings : "");
  for (std::string name, value; std::getline(in, name, '=') && std::getline(in, value, ',');) {
    control(name) = std::stol(value);
  }
}

}  // namespace
}  // namespace sim

long metal_sim_get(const char* name) { return sim::control(name); }
void metal_sim_set(const char* name, long value) { sim::control(name) = value; }

bool metal_sim_available(const char* condition) {
  int major = 0, minor = 0;
  sim::require(std::sscanf(condition, "macOS %d.%d", &major, &minor) == 2, "cannot read ",
               condition);
  return sim::controls.macos >= 100 * major + minor;
}
