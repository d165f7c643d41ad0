// Runs one dispatch of a CPU kernel without the runtime, so that it can run under an emulator.
//
// Standard input has 64-bit numbers: the counts of groups, words and arrays; the argument block;
// and for each array its word, its size in bytes and then its bytes. Standard output gets the fault
// record up to its thread, the arrays, and the print log's records. A guard page follows each
// array, so that an overrun crashes.

#include <dlfcn.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cpu/abi.h"

static FrWord next(void) {
  FrWord word;
  if (fread(&word, sizeof word, 1, stdin) != 1) abort();
  return word;
}

static char* guarded(size_t nbytes) {
  const size_t page = sysconf(_SC_PAGESIZE), usable = (nbytes + page - 1) / page * page;
  char* start = mmap(NULL, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mprotect(start + page, usable, PROT_READ | PROT_WRITE)) abort();
  return start + page + usable - nbytes;
}

int main(int argc, char** argv) {
  void* library = dlopen(argv[argc - 1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  void (*run)(const FrWord*, FrWord, FrWord, FrReport*) = dlsym(library, "fr_main");

  const FrWord groups = next(), words = next(), arrays = next();
  FrWord block[words], sizes[arrays];
  char* data[arrays];
  for (FrWord w = 0; w < words; ++w) block[w] = next();
  for (FrWord a = 0; a < arrays; ++a) {
    const FrWord word = next();
    sizes[a] = next();
    block[word] = (FrWord)(data[a] = guarded(sizes[a]));
    if (fread(data[a], 1, sizes[a], stdin) != sizes[a]) abort();
  }

  static FrWord log[2 + FR_PRINT_CAPACITY + 64];
  FrReport report = {.prints = (FrPrintLog*)log};
  run(block, groups / 3, groups, &report);  // in two ranges, as two workers would
  run(block, 0, groups / 3, &report);
  fwrite(&report.fault, offsetof(FrFault, thread), 1, stdout);
  for (FrWord a = 0; a < arrays; ++a) fwrite(data[a], 1, sizes[a], stdout);
  fwrite(report.prints->words, sizeof(FrWord), report.prints->used, stdout);
  return 0;
}
