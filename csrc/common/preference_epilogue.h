// From a pair's sequence sums to its DPO loss, metrics and gradient.
// fastalign/backends/preference_epilogue.py describes the arrays; fastalign/objectives/dpo.py is
// the specification.
#pragma once

#include "portable.h"

namespace fastalign {

enum Link { kSigmoid, kHinge, kIpo, kRobust };
enum BetaMode { kConstantBeta, kGivenBeta, kClampedMargin, kAbsoluteMargin };
enum PreferenceTerm {
  kPairLoss,
  kChosenReward,
  kRejectedReward,
  kRewardMargin,
  kAccuracy,
  kChosenLogprob,
  kRejectedLogprob,
  kBeta,
  kNegativeMargin
};

struct PreferenceOptions {
  int link, beta_mode;
  float base, w, k, smoothing;
};

struct Pairs {
  const float* policy;
  const float* reference;
  const bool* live;
  const int64_t* offsets;  // null for equal lengths
  const float* per_pair;
  bool per_token_reference;
  int64_t pair_count, positions;

  FASTALIGN_INLINE int64_t begin(int64_t sequence) const {
    return offsets ? offsets[sequence] : sequence * (positions / (2 * pair_count));
  }
};

// Sums over a sequence's live tokens. `ratio` lacks a reference that is given per sequence.
struct SequenceSums {
  float logprob, ratio, length;
};

// The derivative of the pair's loss by each live log-prob of its two sequences.
struct PairDerivative {
  float chosen, rejected;
};

FASTALIGN_INLINE float log_sigmoid(float x) { return at_most(x, 0) - log1pf(expf(-fabsf(x))); }
FASTALIGN_INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

FASTALIGN_INLINE float pair_beta(const PreferenceOptions& options, float given) {
  if (options.beta_mode == kConstantBeta) return options.base;
  if (options.beta_mode == kGivenBeta) return given;
  const float margin = options.beta_mode == kAbsoluteMargin ? fabsf(given) : at_least(given, 0);
  return options.base * (1 - options.w * expm1f(-options.k * margin));
}

// Writes the pair's entry in each row of `terms`, unless that is null.
FASTALIGN_INLINE PairDerivative finish_pair(const Pairs& pairs, const PreferenceOptions& options,
                                            int64_t pair, SequenceSums chosen,
                                            SequenceSums rejected, float* terms) {
  const int64_t count = pairs.pair_count;
  if (!pairs.per_token_reference) {
    if (chosen.length > 0) chosen.ratio -= pairs.reference[pair];
    if (rejected.length > 0) rejected.ratio -= pairs.reference[count + pair];
  }
  const float given = pairs.per_pair ? pairs.per_pair[pair] : 0;
  const float beta = pair_beta(options, given), z = beta * (chosen.ratio - rejected.ratio);

  float loss;
  PairDerivative derivative;
  if (options.link == kIpo) {
    const float chosen_length = at_least(chosen.length, 1);
    const float rejected_length = at_least(rejected.length, 1);
    const float miss =
        chosen.ratio / chosen_length - rejected.ratio / rejected_length - 0.5f / beta;
    loss = miss * miss;
    derivative = {2 * miss / chosen_length, -2 * miss / rejected_length};
  } else {
    float slope;
    if (options.link == kHinge) {
      loss = at_least(1 - z, 0);
      slope = loss > 0 ? -1 : loss;  // 0, or the NaN
    } else {
      // Both links are -keep * log sigmoid(z) - flip * log sigmoid(-z).
      const float epsilon = options.smoothing;
      const float divisor = options.link == kRobust ? 1 - 2 * epsilon : 1;
      const float keep = (1 - epsilon) / divisor;
      const float flip = (options.link == kRobust ? -epsilon : epsilon) / divisor;
      loss = -keep * log_sigmoid(z) - (epsilon > 0 ? flip * log_sigmoid(-z) : 0);
      slope = flip * sigmoid(z) - keep * sigmoid(-z);
    }
    derivative = {slope * beta, -slope * beta};
  }

  if (terms) {
    float* entry = terms + pair;
    entry[kPairLoss * count] = chosen.length + rejected.length > 0 ? loss : 0;
    entry[kChosenReward * count] = beta * chosen.ratio;
    entry[kRejectedReward * count] = beta * rejected.ratio;
    entry[kRewardMargin * count] = z;
    entry[kAccuracy * count] = z > 0;
    entry[kChosenLogprob * count] = chosen.logprob;
    entry[kRejectedLogprob * count] = rejected.logprob;
    entry[kBeta * count] = beta;
    entry[kNegativeMargin * count] = given < 0;
  }
  return derivative;
}

}  // namespace fastalign
