// The policy epilogue: a block takes one sequence.
#pragma once

#include "block.cuh"
#include "common/policy_epilogue.h"

namespace fastalign::cuda {

struct BlockTeam {
  using Sum = double;  // a thread may add thousands of tokens
  __device__ __forceinline__ int rank() const { return threadIdx.x; }
  __device__ __forceinline__ int size() const { return kThreads; }
  __device__ __forceinline__ Sum sum(Sum value) const {
    block_reduce<1>(&value, Add());
    return value;
  }
};

__global__ void __launch_bounds__(kThreads)
    policy_epilogue_kernel(Rollouts rollouts, PolicyOptions options, PolicyResults out) {
  sequence_epilogue(rollouts, options, blockIdx.x, out, BlockTeam());
}

}  // namespace fastalign::cuda
