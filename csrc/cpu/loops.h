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

// While it lives, this thread takes subnormal numbers for 0. The probabilities of real logits reach
// down to them, and Intel's processors need a hundred times as long for each one.
class FlushSubnormals {
#if defined(__SSE__)
 public:
  FlushSubnormals() : before_(__builtin_ia32_stmxcsr()) {
    __builtin_ia32_ldmxcsr(before_ | 0x8040);
  }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(before_); }

 private:
  const unsigned before_;
#endif
};

// Calls `body(thread, begin, end)` for runs that cover the tasks, and that shrink towards the end
// as `parallel_for`'s do. `thread` is below `threads`, and is for picking scratch memory.
template <class Body>
void parallel_runs(int64_t tasks, int threads, const Body& body) {
  int64_t next = 0;
  parallel_for(threads, tasks > 1 ? threads : 1, [&](int64_t thread) {
    [[maybe_unused]] const FlushSubnormals flush;
    int64_t begin = __atomic_load_n(&next, __ATOMIC_RELAXED);
    while (begin < tasks) {
      const int64_t end = begin + (threads > 1 ? blocks(tasks - begin, 2 * threads) : tasks);
      if (!__atomic_compare_exchange_n(&next, &begin, end, false, __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED))
        continue;
      body(thread, begin, end);
      begin = end;
    }
  });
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

// Asks for a line to be in the second-level cache. It may be outside every object, which is why
// this is not pointer arithmetic.
FASTALIGN_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

FASTALIGN_INLINE void prefetch(const void* data, int64_t offset) {
  prefetch(reinterpret_cast<uintptr_t>(data) + offset);
}

FASTALIGN_INLINE void prefetch_range(uintptr_t address, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += kCacheLine) prefetch(address + done);
}

}  // namespace
}  // namespace fastalign::cpu
