#pragma once

#include <cuda_runtime_api.h>

extern uint3 threadIdx, blockIdx;
extern dim3 gridDim;

namespace host {

// Runs `body(argument)` once for each thread of the grid, unless CUDA would refuse the launch.
cudaError_t run_grid(const cudaLaunchConfig_t& config, void (*body)(const void*),
                     const void* argument);
void sync_block();
double shuffle_xor(unsigned mask, double value, int distance);

}  // namespace host
