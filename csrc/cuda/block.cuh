// The shape of every block, and reductions over one. Their order is fixed, and so are their bits.
#pragma once

#include <cmath>
#include <cstdint>

namespace fastalign::cuda {

constexpr int kLanes = 32, kWarps = 8, kThreads = kLanes * kWarps;

struct Add {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Drops a NaN, which the sum of exponentials then carries to the result.
struct Larger {
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Within each `kSpan` lanes, combines those whose indices are equal modulo `kSpacing`. Each of them
// gets the result.
template <int kSpacing = 1, int kSpan = kLanes, class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kSpan / 2; distance >= kSpacing; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  return value;
}

// Combines each of `kCount` values over the block. Every thread calls it, and gets the results.
template <int kCount, class T, class Combine>
__device__ __forceinline__ void block_reduce(T* values, Combine combine) {
  __shared__ T of_warp[kCount][kWarps];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const T value = warp_reduce(values[i], combine);
    if (threadIdx.x % kLanes == 0) of_warp[i][threadIdx.x / kLanes] = value;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = of_warp[i][0];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) values[i] = combine(values[i], of_warp[i][warp]);
  }
  __syncthreads();  // a later call may overwrite `of_warp`
}

// This thread's index in a grid of one dimension.
__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

}  // namespace fastalign::cuda
