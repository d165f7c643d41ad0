// The kernels of client.h and printing.cpp for the CPU backend. They are built with the sanitizers,
// so that those see the kernels' memory accesses.
#include "cpu/report.h"

using namespace ferrule;

extern "C" [[gnu::visibility("default")]] void mix(const Word* block, Word first, Word end,
                                                   cpu::KernelReport*) {
  const uint64_t group = reinterpret_cast<const Launch*>(block)->group[0];
  const auto* x = reinterpret_cast<const uint32_t*>(block[kLaunchWords]);
  auto* y = reinterpret_cast<uint32_t*>(block[kLaunchWords + 2]);
  const auto salt = uint32_t(block[kLaunchWords + 4]);
  for (uint64_t i = first * group; i < end * group; ++i) y[i] = y[i] * 31 + x[i] + salt;
}

// Prints its one scalar. The dispatch has one thread, and is its submission's only command.
extern "C" [[gnu::visibility("default")]] void say(const Word* block, Word, Word,
                                                   cpu::KernelReport* report) {
  PrintLog& log = *report->prints;
  log.words[log.used++] = Word{reinterpret_cast<const Launch*>(block)->pipeline} << 32;
  log.words[log.used++] = block[kLaunchWords];
}
