#include "cuda/transfer.h"

#include <algorithm>

#include "core/base/rows.h"

namespace ferrule::cuda {
namespace {

constexpr size_t kMaxPitch = INT32_MAX;  // CU_DEVICE_ATTRIBUTE_MAX_PITCH
// The copy engine pays for each row, however short. So up to this pitch, a read takes the gaps too,
// kGatherBytes at a time, and the host picks out the rows. A write has no such choice.
constexpr size_t kMaxGatheredPitch = 256, kGatherBytes = 1 << 20;

void check_copy(Status status) { check(status, "copying memory"); }

void start_linear(uint64_t address, size_t nbytes, std::byte* host, bool to_device, Stream stream) {
  check_copy(!host       ? cu.MemsetD8Async(address, 0, nbytes, stream)
             : to_device ? cu.MemcpyHtoDAsync(address, host, nbytes, stream)
                         : cu.MemcpyDtoHAsync(host, address, nbytes, stream));
}

void start_pitched(const Rows& rows, std::byte* host, bool to_device, Stream stream) {
  const auto [address, nbytes, count, pitch] = rows;
  if (!host) return check_copy(cu.MemsetD2D8Async(address, pitch, 0, nbytes, count, stream));
  const CopySide on_host{0, 0, kHostMemory, host, 0, nullptr, nbytes};
  const CopySide on_device{0, 0, kDeviceMemory, nullptr, address, nullptr, pitch};
  const Copy2D copy{to_device ? on_host : on_device, to_device ? on_device : on_host, nbytes,
                    count};
  check_copy(cu.Memcpy2DAsync(&copy, stream));
}

void read_and_gather(const Rows& rows, std::byte* host, Stream stream) {
  const auto [address, nbytes, count, pitch] = rows;
  const size_t per_chunk = std::min(count, kGatherBytes / pitch);
  const std::unique_ptr<std::byte[]> chunk(new std::byte[per_chunk * pitch]);
  for (size_t first = 0; first < count; first += per_chunk) {
    const size_t taken = std::min(per_chunk, count - first);
    // The gap after the last row may lie outside the allocation.
    start_linear(address + first * pitch, (taken - 1) * pitch + nbytes, chunk.get(), false, stream);
    check_copy(cu.StreamSynchronize(stream));
    copy_rows(host + first * nbytes, nbytes, chunk.get(), pitch, nbytes, taken);
  }
}

}  // namespace

void transfer(const Rows& rows, std::byte* host, bool to_device, Stream stream) {
  const auto [address, nbytes, count, pitch] = rows;
  if (count == 1 || pitch == nbytes) {
    start_linear(address, count * nbytes, host, to_device, stream);
  } else if (!to_device && pitch <= kMaxGatheredPitch) {
    return read_and_gather(rows, host, stream);
  } else if (pitch <= kMaxPitch) {
    start_pitched(rows, host, to_device, stream);
  } else {
    for (size_t row = 0; row < count; ++row) {
      start_linear(address + row * pitch, nbytes, host ? host + row * nbytes : nullptr, to_device,
                   stream);
    }
  }
  check_copy(cu.StreamSynchronize(stream));
}

}  // namespace ferrule::cuda
