// The preference epilogue: a block sums a pair's two sequences, applies the link, and spreads its
// derivative over their live tokens.
#pragma once

#include "block.cuh"
#include "common/preference_epilogue.h"

namespace fastalign::cuda {

__device__ __forceinline__ SequenceSums sum_sequence(const Pairs& pairs, int64_t sequence) {
  double sums[3] = {};  // a thread may add thousands of tokens
  const int64_t end = pairs.begin(sequence + 1);
#pragma unroll 4
  for (int64_t token = pairs.begin(sequence) + threadIdx.x; token < end; token += kThreads) {
    const float logprob = pairs.policy[token];
    const float reference = pairs.per_token_reference ? pairs.reference[token] : 0;
    const bool live = pairs.live[token];
    sums[0] += live ? logprob : 0;
    sums[1] += live ? logprob - reference : 0;
    sums[2] += live;
  }
  block_reduce<3>(sums, Add());
  return {static_cast<float>(sums[0]), static_cast<float>(sums[1]), static_cast<float>(sums[2])};
}

__device__ __forceinline__ void spread(const Pairs& pairs, int64_t sequence, float value,
                                       float* derivative) {
  const int64_t end = pairs.begin(sequence + 1);
  for (int64_t token = pairs.begin(sequence) + threadIdx.x; token < end; token += kThreads) {
    derivative[token] = pairs.live[token] ? value : 0;
  }
}

__global__ void __launch_bounds__(kThreads)
    preference_epilogue_kernel(Pairs pairs, PreferenceOptions options, float* terms,
                               float* derivative) {
  const int64_t chosen = blockIdx.x, rejected = chosen + pairs.pair_count;
  const SequenceSums chosen_sums = sum_sequence(pairs, chosen);
  const SequenceSums rejected_sums = sum_sequence(pairs, rejected);
  const PairDerivative slopes = finish_pair(pairs, options, chosen, chosen_sums, rejected_sums,
                                            threadIdx.x == 0 ? terms : nullptr);
  spread(pairs, chosen, slopes.chosen, derivative);
  spread(pairs, rejected, slopes.rejected, derivative);
}

}  // namespace fastalign::cuda
