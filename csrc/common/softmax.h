// The per-token end of the softmax: merging moments, finishing them, and starting the gradient.
// fastalign/backends/moments.py states the same algebra in PyTorch.
#pragma once

#include "portable.h"

namespace fastalign {

enum MomentRow { kTarget, kMax, kSum, kWeighted, kSquares, kTotal, kMomentRows };
enum DetailRow { kDetailMax, kLogSum, kMeanLogit, kIsTop1, kLogSumSq, kDetailRows };

// What a token knows of some columns. The target is in `target` and `total` only.
struct Moments {
  float target, max, sum, weighted, squares, total;
};

FASTALIGN_INLINE Moments no_moments() { return {0, kLowest, 0, 0, 0, 0}; }

// `rows` points at a token's entry in the first row of an array [kMomentRows, stride].
FASTALIGN_INLINE Moments load_moments(const float* rows, int64_t stride) {
  return {rows[kTarget * stride],   rows[kMax * stride],     rows[kSum * stride],
          rows[kWeighted * stride], rows[kSquares * stride], rows[kTotal * stride]};
}

FASTALIGN_INLINE void store_moments(const Moments& m, float* rows, int64_t stride) {
  rows[kTarget * stride] = m.target;
  rows[kMax * stride] = m.max;
  rows[kSum * stride] = m.sum;
  rows[kWeighted * stride] = m.weighted;
  rows[kSquares * stride] = m.squares;
  rows[kTotal * stride] = m.total;
}

// The same moments, measured from a maximum that is no smaller.
FASTALIGN_INLINE Moments rebase(const Moments& m, float max) {
  const float drop = at_least(m.max - max, kFloor), factor = expf(drop);
  return {m.target,
          max,
          factor * m.sum,
          factor * (m.weighted + drop * m.sum),
          factor * factor * m.squares,
          m.total};
}

FASTALIGN_INLINE Moments merge(const Moments& first, const Moments& second) {
  const float max = at_least(first.max, second.max);
  const Moments a = rebase(first, max), b = rebase(second, max);
  return {a.target + b.target, max, a.sum + b.sum, a.weighted + b.weighted, a.squares + b.squares,
          a.total + b.total};
}

// The three arrays of `Stats`, for `count` tokens.
struct Stats {
  float* logprobs;
  float* entropy;
  float* details;
  int64_t count;

  FASTALIGN_INLINE float& detail(int row, int64_t token) const {
    return details[row * count + token];
  }

  FASTALIGN_INLINE void fill(int64_t token, float value) const {
    logprobs[token] = entropy[token] = value;
    for (int row = 0; row < kDetailRows; ++row) detail(row, token) = value;
  }
};

// Puts the target back in, and writes a token's results.
FASTALIGN_INLINE void finish(const Moments& moments, int64_t vocabulary, bool extras,
                             const Stats& stats, int64_t token) {
  const float max = at_least(moments.target, moments.max);
  const Moments others = rebase(moments, max);
  const float target_drop = at_least(moments.target - max, kFloor), target_exp = expf(target_drop);
  const float sum = others.sum + target_exp;
  const bool is_top1 = moments.target >= moments.max;
  const float log_sum = is_top1 ? log1pf(others.sum + (target_exp - 1)) : logf(sum);

  stats.fill(token, 0);
  stats.logprobs[token] = (moments.target - max) - log_sum;
  stats.detail(kDetailMax, token) = max;
  stats.detail(kLogSum, token) = log_sum;
  if (!extras) return;
  stats.entropy[token] = log_sum - (others.weighted + target_exp * target_drop) / sum;
  stats.detail(kMeanLogit, token) = moments.total / static_cast<float>(vocabulary);
  stats.detail(kIsTop1, token) = is_top1;
  stats.detail(kLogSumSq, token) = logf(others.squares + target_exp * target_exp) - 2 * log_sum;
}

enum CoefficientRow {
  kCoefficientMax,
  kCoefficientLogSum,
  kBase,
  kPerLog,
  kTargetGradient,
  kCoefficientRows
};

// With log p = (z - max) - log_sum, the target's gradient is `target`, and any other column's is
// p * (base + per_log * log p).
struct Coefficients {
  float max, log_sum, base, per_log, target;
};

// `chain` is the derivative of z by the raw logit.
FASTALIGN_INLINE Coefficients coefficients(const Stats& stats, int64_t token, float grad_logprob,
                                           float grad_entropy, float chain) {
  const float logprob = stats.logprobs[token], entropy = stats.entropy[token];
  const float floored = at_least(logprob, kFloor);
  const float target =
      -grad_logprob * expm1f(logprob) - grad_entropy * expf(floored) * (floored + entropy);
  return {stats.detail(kDetailMax, token), stats.detail(kLogSum, token),
          -(grad_logprob + grad_entropy * entropy) * chain, -grad_entropy * chain, target * chain};
}

}  // namespace fastalign
