// From a sequence's log-probs to its policy-gradient loss, metrics and gradient.
// fastalign/backends/policy_epilogue.py describes the arrays; fastalign/objectives/policy.py is the
// specification.
#pragma once

#include "portable.h"

namespace fastalign {

constexpr float kMaxLogRatio = 20;
constexpr float kMaxLogWeight = 1e6f;

enum class Form : int { kClipped, kReshaped };
enum class Level : int { kToken, kMean, kSum };
enum class Estimator : int { kK1, kK2, kK3 };
enum PolicyTerm {
  kTermLoss,
  kTermSurrogate,
  kTermLength,
  kTermKl,
  kTermEntropy,
  kTermDrift,
  kTermLowClips,
  kTermHighClips,
  kTermDualClips,
  kPolicyTerms
};

struct PolicyOptions {
  Form form;
  Level level;
  Estimator estimator;
  bool correct_kl, average;
  float log_low, log_high, log_dual, power, kl_coef, entropy_coef;
  const float* reshape;  // may be null
};

// Null stands for None.
struct Rollouts {
  const float* policy;
  const float* entropy;
  const float* old;
  const float* reference;
  const float* advantages;
  const float* weights;
  const bool* live;
  const int64_t* offsets;
  bool per_token_advantages;
  int64_t sequence_count, positions;

  FASTALIGN_INLINE int64_t begin(int64_t sequence) const {
    return offsets ? offsets[sequence] : sequence * (positions / sequence_count);
  }
  FASTALIGN_INLINE float log_ratio(int64_t position) const {
    return policy[position] - (old ? old : policy)[position];
  }
};

struct PolicyResults {
  float* terms;
  float* by_policy;
  float* by_entropy;   // may be null
  float* log_weights;  // may be null
};

// A value, and its derivative by the token's log-prob.
struct ValueAndSlope {
  float value, slope;
};

// One live token's share of each term, and the two routes of its loss's derivative.
struct TokenShare {
  float terms[kPolicyTerms];
  float by_logprob;  // directly, by the token's own log-prob
  float by_ratio;    // by x, which may be the whole sequence's
  float log_weight;
};

FASTALIGN_INLINE ValueAndSlope capped_exp(float x) {
  const float value = expf(at_most(x, kMaxLogRatio));
  return {value, x > kMaxLogRatio ? 0 : value};
}

FASTALIGN_INLINE ValueAndSlope token_kl(const PolicyOptions& options, float delta,
                                        float log_ratio) {
  ValueAndSlope kl = {-delta, 1};
  if (options.estimator == Estimator::kK2) kl = {0.5f * delta * delta, -delta};
  if (options.estimator == Estimator::kK3) {
    const float capped = at_most(delta, kMaxLogRatio), excess = expm1f(capped);
    kl = {excess - capped, delta > kMaxLogRatio ? 0 : -excess};
  }
  if (!options.correct_kl) return kl;
  const ValueAndSlope ratio = capped_exp(log_ratio);
  const float through_ratio = options.estimator == Estimator::kK2 ? 0 : kl.value * ratio.slope;
  return {kl.value * ratio.value, kl.slope * ratio.value + through_ratio};
}

// `sequence_log_ratio` is the sequence's mean or sum, and is not read at token level.
FASTALIGN_INLINE TokenShare token_share(const Rollouts& in, const PolicyOptions& options,
                                        int64_t sequence, int64_t position,
                                        float sequence_log_ratio) {
  const float logprob = in.policy[position], log_ratio = in.log_ratio(position);
  const float x = options.level == Level::kToken ? log_ratio : sequence_log_ratio;
  const float advantage = in.advantages[in.per_token_advantages ? position : sequence];
  const float gain = -advantage * (in.weights ? in.weights[position] : 1);

  TokenShare share = {};
  float loss;
  if (options.form == Form::kClipped) {
    const bool low = advantage < 0 && x < options.log_low;
    const bool high = advantage > 0 && x > options.log_high;
    const bool dual = advantage < 0 && x > options.log_dual;
    const float bound = low ? options.log_low : high ? options.log_high : options.log_dual;
    const bool clipped = low || high || dual;
    const ValueAndSlope ratio = capped_exp(clipped ? bound : x);
    loss = gain * ratio.value;
    share.by_ratio = clipped ? 0 : gain * ratio.slope;
    share.terms[kTermLowClips] = low;
    share.terms[kTermHighClips] = high;
    share.terms[kTermDualClips] = dual;
  } else {
    const float power = options.reshape ? options.reshape[0] : options.power;
    const float log_cap = options.reshape ? options.reshape[1] : options.log_high;
    share.log_weight =
        power * at_most(at_most(at_least(x, -kMaxLogWeight), kMaxLogWeight), log_cap);
    share.by_logprob = gain * capped_exp(share.log_weight).value;
    loss = share.by_logprob * logprob;
    share.terms[kTermHighClips] = advantage > 0 && x > log_cap;
  }
  share.terms[kTermSurrogate] = loss;

  if (in.reference) {
    const ValueAndSlope kl = token_kl(options, in.reference[position] - logprob, log_ratio);
    share.terms[kTermKl] = kl.value;
    if (options.kl_coef != 0) {
      loss += options.kl_coef * kl.value;
      share.by_logprob += options.kl_coef * kl.slope;
    }
  }
  if (in.entropy) {
    share.terms[kTermEntropy] = in.entropy[position];
    if (options.entropy_coef != 0) loss -= options.entropy_coef * in.entropy[position];
  }
  share.terms[kTermLoss] = loss;
  share.terms[kTermLength] = 1;
  share.terms[kTermDrift] = 0.5f * log_ratio * log_ratio;
  return share;
}

// The threads that share a sequence. This one is a single thread; a GPU's is a block, whose `sum`
// gives every thread the total of all, added in a fixed order, and may be called back to back.
struct SingleThread {
  using Sum = double;
  FASTALIGN_INLINE int rank() const { return 0; }
  FASTALIGN_INLINE int size() const { return 1; }
  FASTALIGN_INLINE Sum sum(Sum value) const { return value; }
};

// Writes the sequence's column of the terms, and the derivatives at all of its positions. Every
// thread of the team calls it, and all of them make the same calls to `sum`.
template <class Team>
FASTALIGN_INLINE void sequence_epilogue(const Rollouts& in, const PolicyOptions& options,
                                        int64_t sequence, const PolicyResults& out,
                                        const Team& team) {
  using Sum = typename Team::Sum;
  const int64_t first = in.begin(sequence) + team.rank(), end = in.begin(sequence + 1);

  Sum length = 0, log_ratio = 0;
  for (int64_t position = first; position < end; position += team.size()) {
    if (!in.live[position]) continue;
    length += 1;
    log_ratio += in.log_ratio(position);
  }
  const float inverse_length = 1 / at_least(static_cast<float>(team.sum(length)), 1);
  const float per_token = options.level == Level::kMean ? inverse_length : 1;  // dx / d log-prob
  const float x = static_cast<float>(team.sum(log_ratio)) * per_token;
  const float scale = options.average ? inverse_length : 1;
  const bool own_ratio = options.level == Level::kToken;

  Sum terms[kPolicyTerms] = {}, by_ratio = 0;
  for (int64_t position = first; position < end; position += team.size()) {
    float by_policy = 0, by_entropy = 0, log_weight = 0;
    if (in.live[position]) {
      const TokenShare share = token_share(in, options, sequence, position, x);
      for (int term = 0; term < kPolicyTerms; ++term) terms[term] += share.terms[term];
      by_ratio += share.by_ratio;
      log_weight = share.log_weight;
      by_policy = scale * (share.by_logprob + (own_ratio ? share.by_ratio : 0));
      by_entropy = -scale * options.entropy_coef;
    }
    out.by_policy[position] = by_policy;
    if (out.log_weights) out.log_weights[position] = log_weight;
    if (out.by_entropy) out.by_entropy[position] = by_entropy;
  }
  for (int term = 0; term < kPolicyTerms; ++term) {
    const float total = static_cast<float>(team.sum(terms[term]));
    if (team.rank() != 0) continue;
    out.terms[term * in.sequence_count + sequence] = term <= kTermSurrogate ? scale * total : total;
  }
  if (own_ratio || options.form != Form::kClipped) return;

  // A sequence's ratio carries every token's loss to every token. Each thread revisits only what
  // it wrote itself.
  const float shared = scale * per_token * static_cast<float>(team.sum(by_ratio));
  for (int64_t position = first; position < end; position += team.size()) {
    if (in.live[position]) out.by_policy[position] += shared;
  }
}

}  // namespace fastalign
