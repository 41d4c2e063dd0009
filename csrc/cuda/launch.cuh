// The one place where kernels are launched, and the choice among a kernel's instances.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "block.cuh"
#include "passes.h"

namespace fastalign::cuda {

constexpr unsigned kMaxGridY = 65535;

inline unsigned blocks_for(int64_t count, int64_t per_block) {
  return static_cast<unsigned>((count + per_block - 1) / per_block);
}

// Throws if the launch is refused. The runtime is linked statically, so an error that it keeps is
// never torch's, and torch never finds one of ours.
template <class... Parameters, class... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), dim3 grid, Stream stream,
            const Arguments&... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = dim3(kThreads);
  config.stream = reinterpret_cast<cudaStream_t>(stream);
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("fastalign could not launch its CUDA kernel ") + name +
                             ": " + cudaGetErrorString(error));
  }
}

// Calls `body` with a value of the element type that `dtype` names.
template <class Body>
void with_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kBFloat16:
      return body(__nv_bfloat16());
    case Dtype::kFloat16:
      return body(__half());
    case Dtype::kFloat32:
      return body(float());
  }
}

}  // namespace fastalign::cuda
