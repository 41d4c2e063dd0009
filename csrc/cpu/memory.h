// Large buffers.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <new>

#include "common/portable.h"

namespace fastalign::cpu {

constexpr int64_t kCacheLine = 64, kHugePage = int64_t{2} << 20;

// The first touch of fresh memory is several times faster in huge pages.
FASTALIGN_INLINE void advise_huge_pages([[maybe_unused]] void* data,
                                        [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

namespace {

// Uninitialized 32-bit cells, allocated when first reserved. Never reserve in a parallel region,
// which an exception cannot leave.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { free(data_); }

  float* data() const { return static_cast<float*>(data_); }

  // Growing drops the contents.
  float* reserve(int64_t cells) {
    if (cells <= cells_) return data();
    free(data_);
    data_ = nullptr;
    cells_ = 0;
    int64_t bytes = 4 * cells;
    const int64_t alignment = bytes >= kHugePage / 2 ? kHugePage : kCacheLine;
    if (alignment == kHugePage) bytes += -bytes & (kHugePage - 1);
    if (posix_memalign(&data_, alignment, bytes) != 0) throw std::bad_alloc();
    advise_huge_pages(data_, bytes);
    cells_ = cells;
    return data();
  }

 private:
  void* data_ = nullptr;
  int64_t cells_ = 0;
};

}  // namespace
}  // namespace fastalign::cpu
