// Runs csrc/cuda/transfer.cpp on mock_cuda.c, whose device memory is the host's.
#include <sys/mman.h>

#include <algorithm>
#include <vector>

#include "cuda/transfer.h"
#include "expect.h"

extern "C" int pitched_copies, longest_read;

using namespace ferrule;

// Writes, reads and clears the rows, which end at a guard page. Returns how many of the three took
// the driver's two-dimensional calls.
int round_trip(size_t nbytes, size_t count, size_t pitch) {
  constexpr size_t kPage = 64 << 10;
  constexpr std::byte kGap{0xFF};
  const size_t span = (count - 1) * pitch + nbytes, usable = (span + kPage - 1) / kPage * kPage;
  void* const mapped = mmap(nullptr, usable + kPage, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  expect(mapped != MAP_FAILED, "no address space");
  std::byte* const device = static_cast<std::byte*>(mapped) + usable - span;
  mprotect(device + span, kPage, PROT_NONE);

  const bool has_gaps = pitch > nbytes;
  for (size_t row = 1; has_gaps && row < count; ++row) {
    device[(row - 1) * pitch + nbytes] = device[row * pitch - 1] = kGap;
  }
  const auto device_holds = [&](const std::vector<std::byte>& packed) {
    for (size_t row = 0; row < count; ++row) {
      const std::byte* const start = device + row * pitch;
      if (!std::equal(start, start + nbytes, &packed[row * nbytes])) return false;
      if (has_gaps && row > 0 && start[-1] != kGap) return false;
      if (has_gaps && row + 1 < count && start[nbytes] != kGap) return false;
    }
    return true;
  };

  std::vector<std::byte> sent(nbytes * count), received(sent.size()), zeros(sent.size());
  for (size_t at = 0; at < sent.size(); ++at) sent[at] = std::byte(1 + at % 251);
  const cuda::Rows rows{reinterpret_cast<uintptr_t>(device), nbytes, count, pitch};
  pitched_copies = 0;
  cuda::transfer(rows, sent.data(), true, nullptr);
  expect(device_holds(sent), "a write is wrong");
  cuda::transfer(rows, received.data(), false, nullptr);
  expect(received == sent, "a read is wrong");
  cuda::transfer(rows, nullptr, true, nullptr);
  expect(device_holds(zeros), "a clear is wrong");
  munmap(mapped, usable + kPage);
  return pitched_copies;
}

int main() {
  cuda::load_driver();
  expect(round_trip(100, 1, 0) == 0 && round_trip(100, 7, 100) == 0, "a linear copy was pitched");
  for (const size_t nbytes : {1, 2, 3, 4, 8}) {
    expect(round_trip(nbytes, 200'001, 12) == 2, "a read of short rows was not gathered");
  }
  expect(longest_read <= 1 << 20, "a gather's chunks are not bounded");
  expect(round_trip(4, 1000, 257) == 3 && round_trip(5, 2, INT32_MAX) == 3, "rows went one by one");
  expect(round_trip(5, 3, size_t{1} << 31) == 0, "the driver was given too long a pitch");
}
