// What lets a header serve both the CPU and the CUDA kernels.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define FASTALIGN_INLINE __host__ __device__ __forceinline__
#else
// Always inlined: the CPU kernels are built once for each instruction set, and the linker must
// never pick one set's copy of a function for another.
#define FASTALIGN_INLINE inline __attribute__((always_inline))
#endif

// For loops over an array that must stay in registers. nvcc unrolls them unasked.
#ifdef __CUDACC__
#define FASTALIGN_UNROLL
#else
#define FASTALIGN_UNROLL _Pragma("GCC unroll 16")
#endif

namespace fastalign {

// These mirror fastalign/backends/interface.py.
constexpr int64_t kIgnored = -(int64_t{1} << 62);
constexpr float kFloor = -1e4f;
constexpr float kLowest = -FLT_MAX;
enum class Dtype : int { kFloat32, kBFloat16, kFloat16 };

// Unlike fmaxf and fminf, these keep a NaN in x: a diverged run must reach the loss.
FASTALIGN_INLINE float at_least(float x, float bound) { return x < bound ? bound : x; }
FASTALIGN_INLINE float at_most(float x, float bound) { return x > bound ? bound : x; }

// Kahan's summation: `residual` keeps what rounding has dropped from `sum`, and offers it again
// with the next term. An infinite sum has none, or it would turn into NaN.
template <class V>
FASTALIGN_INLINE void add_compensated(V& sum, V& residual, V term) {
  const V offered = term + residual, total = sum + offered;
  residual = total - total == V{} ? offered - (total - sum) : V{};
  sum = total;
}

}  // namespace fastalign
