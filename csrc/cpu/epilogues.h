// The fused steps from log-probs to a loss. The maths is in csrc/common; these are its loops.
#pragma once

#include "common/policy_epilogue.h"
#include "common/preference_epilogue.h"
#include "loops.h"

namespace fastalign::cpu {
namespace {

// All ones in the lanes of live tokens.
FASTALIGN_INLINE Bits live_lanes(const bool* live, int64_t count) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  Bytes flags = {};
  memcpy(&flags, live, count >= kLanes ? kLanes : count);
  return -__builtin_convertvector(flags, Bits);
}

FASTALIGN_INLINE Vec only(Bits lanes, Vec x) { return Vec(lanes & Bits(x)); }

SequenceSums sequence_sums(const Pairs& pairs, int64_t sequence) {
  // Short runs are summed plainly, which hides the latency of the compensated sums.
  constexpr int kRun = 4 * kLanes;
  Vec logprob = {}, logprob_residual = {}, ratio = {}, ratio_residual = {}, length = {};
  const int64_t end = pairs.begin(sequence + 1);
  for (int64_t first = pairs.begin(sequence); first < end; first += kRun) {
    Vec run_logprob = {}, run_ratio = {};
    for (int64_t i = first; i < smaller(first + kRun, end); i += kLanes) {
      const Bits live = live_lanes(pairs.live + i, end - i);
      const Vec policy = load(pairs.policy + i, end - i);
      const Vec reference = pairs.per_token_reference ? load(pairs.reference + i, end - i) : Vec{};
      run_logprob += only(live, policy);
      run_ratio += only(live, policy - reference);
      length += only(live, splat(1));
    }
    add_compensated(logprob, logprob_residual, run_logprob);
    add_compensated(ratio, ratio_residual, run_ratio);
  }
  return {sum_lanes(logprob), sum_lanes(ratio), sum_lanes(length)};
}

void spread(const Pairs& pairs, int64_t sequence, float value, float* out) {
  for (int64_t i = pairs.begin(sequence), end = pairs.begin(sequence + 1); i < end; i += kLanes) {
    store(out + i, only(live_lanes(pairs.live + i, end - i), splat(value)), end - i);
  }
}

void preference_epilogue(const Pairs& pairs, const PreferenceOptions& options, float* terms,
                         float* derivative, int threads) {
  parallel_for(pairs.pair_count, threads_for(pairs.positions, threads), [&](int64_t pair) {
    const int64_t other = pairs.pair_count + pair;
    const PairDerivative found = finish_pair(pairs, options, pair, sequence_sums(pairs, pair),
                                             sequence_sums(pairs, other), terms);
    spread(pairs, pair, found.chosen, derivative);
    spread(pairs, other, found.rejected, derivative);
  });
}

void policy_epilogue(const Rollouts& in, const PolicyOptions& options, const PolicyResults& out,
                     int threads) {
  constexpr int kElementsPerToken = 32;
  threads = threads_for(in.positions * kElementsPerToken, threads);
  parallel_for(in.sequence_count, threads, [&](int64_t sequence) {
    sequence_epilogue(in, options, sequence, out, SingleThread{});
  });
}

}  // namespace
}  // namespace fastalign::cpu
