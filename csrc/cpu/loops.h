// Small tools for the kernels' loops.
#pragma once

#include "common/arguments.h"
#include "memory.h"
#include "vec.h"

namespace fastalign::cpu {
namespace {

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }
constexpr int64_t blocks(int64_t size, int64_t block) { return (size + block - 1) / block; }
constexpr int64_t round_up(int64_t size, int64_t block) { return blocks(size, block) * block; }

// Calls `body(task)` for each task. A thread takes runs of neighbouring tasks, which share data;
// the runs shrink towards the end, so that a slow core does not hold up the others. No result may
// depend on which thread ran a task.
template <class Body>
void parallel_for(int64_t tasks, [[maybe_unused]] int threads, const Body& body) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1) {
#pragma omp parallel for schedule(guided) num_threads(threads)
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
#endif
  for (int64_t task = 0; task < tasks; ++task) body(task);
}

// For tasks of which whole runs may be empty, as the rows of ignored tokens are. A run is still
// long enough that threads seldom wait for the first touch of one page.
template <class Body>
void parallel_for_uneven(int64_t tasks, [[maybe_unused]] int threads, const Body& body) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1) {
#pragma omp parallel for schedule(dynamic, blocks(tasks, 32 * threads)) num_threads(threads)
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
#endif
  for (int64_t task = 0; task < tasks; ++task) body(task);
}

// Waking the other threads costs about as much as touching this many elements.
constexpr int threads_for(int64_t elements, int threads) { return elements < 32768 ? 1 : threads; }

// Calls `body(first, lanes)` for each vector of `count` elements. Only the last call's `lanes` is
// not a constant, so the others compile to whole loads and stores.
template <class Body>
FASTALIGN_INLINE void for_vectors(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, int64_t{kLanes});
  if (first < count) body(first, count - first);
}

#define FASTALIGN_INLINE_LAMBDA __attribute__((always_inline))

// Calls `body` with `data` as a pointer to its own type.
template <class Body>
FASTALIGN_INLINE void with_type(void* data, Dtype dtype, const Body& body) {
  if (dtype == Dtype::kBFloat16) return body(static_cast<BFloat16*>(data));
  if (dtype == Dtype::kFloat16) return body(static_cast<Float16*>(data));
  body(static_cast<float*>(data));
}

// Asks for the line at `offset` bytes past `data` to be in the second-level cache. That may be
// outside every object, which is why it is not pointer arithmetic.
FASTALIGN_INLINE void prefetch(const void* data, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + offset), 0,
                     2);
}

FASTALIGN_INLINE void prefetch_range(const void* data, int64_t offset, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += kCacheLine) prefetch(data, offset + done);
}

}  // namespace
}  // namespace fastalign::cpu
