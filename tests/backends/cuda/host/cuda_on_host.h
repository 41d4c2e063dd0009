// Included before each .cu file, this lets g++ compile it unchanged. scheduler.cpp runs the grids.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "scheduler.h"

#undef __shared__
#undef __launch_bounds__
#define __shared__ static
#define __launch_bounds__(...)
#define cudaLaunchKernelEx host::launch

inline void __syncthreads() { host::sync_block(); }

// A double holds any float exactly.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return static_cast<T>(host::shuffle_xor(mask, value, distance));
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t bits) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> bits % 32);
}

namespace host {

template <class Kernel, class... Arguments>
cudaError_t launch(const cudaLaunchConfig_t* config, Kernel kernel, const Arguments&... arguments) {
  const auto call = [&] { kernel(arguments...); };
  return run_grid(*config, [](const void* f) { (*static_cast<decltype(&call)>(f))(); }, &call);
}

}  // namespace host
