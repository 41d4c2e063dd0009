// Loops that do nothing but multiply-add, or nothing but read: this processor's limits.
// benchmarks/limits.py compiles it for the machine at hand.
#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace {

// As many independent sums as hide the instruction's latency, and still fit in the registers.
constexpr int kSums = 14;

template <class Vec, class Step>
double repeat(int64_t steps, int operations, int threads, Step step) {
#pragma omp parallel num_threads(threads)
  {
    Vec sums[kSums] = {};
    const Vec factor = Vec{} + 1.2345e-3f;
    for (int64_t i = 0; i < steps; ++i) {
#pragma GCC unroll 16
      for (int j = 0; j < kSums; ++j) {
        Vec sum = step(factor, sums[j]);
#if defined(__aarch64__)
        asm volatile("" : "+w"(sum));
#else
        asm volatile("" : "+v"(sum));
#endif
        sums[j] = sum;
      }
    }
  }
  return static_cast<double>(steps) * kSums * operations * threads;
}

}  // namespace

// Each returns the floating-point operations that it did.
extern "C" double multiply_float32(int64_t steps, int threads) {
#if defined(__AVX512F__)
  return repeat<__m512>(steps, 32, threads,
                        [](auto x, auto s) { return _mm512_fmadd_ps(x, s, s); });
#elif defined(__AVX2__)
  return repeat<__m256>(steps, 16, threads,
                        [](auto x, auto s) { return _mm256_fmadd_ps(x, s, s); });
#else
  using Vec = float __attribute__((vector_size(16)));
  return repeat<Vec>(steps, 8, threads, [](auto x, auto s) { return x * s + s; });
#endif
}

extern "C" double multiply_bfloat16(int64_t steps, int threads) {
#if defined(__AVX512BF16__)
  return repeat<__m512>(steps, 64, threads, [](auto x, auto s) {
    return _mm512_dpbf16_ps(s, __m512bh(x), __m512bh(x));
  });
#else
  return multiply_float32(steps, threads);
#endif
}

extern "C" uint64_t read_memory(const uint64_t* words, int64_t count, int threads) {
  uint64_t all = 0;
#pragma omp parallel for simd reduction(^ : all) num_threads(threads)
  for (int64_t i = 0; i < count; ++i) all ^= words[i];
  return all;
}
