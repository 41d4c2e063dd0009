// exp, log1p, tanh and the softmax's algebra, on vectors.
#pragma once

#include "common/softmax.h"
#include "vec.h"

namespace fastalign::cpu {
namespace {

constexpr float kLog2e = 1.44269504f;

// (2^f - 1) / f for |f| <= 1/2: the minimax polynomial, with a relative error of 4.4e-7.
FASTALIGN_INLINE Vec exp2_slope(Vec f) {
  Vec q = fma(splat(0.00133335387f), f, splat(0.00966624559f));
  q = fma(q, f, splat(0.0555050021f));
  q = fma(q, f, splat(0.240223513f));
  return fma(q, f, splat(0.693147144f));
}

// t = n + fraction for an integer n, and power = 2^n, which is 0 from t = -127 down.
struct Split {
  Vec fraction, power;
};

FASTALIGN_INLINE Split split(Vec t) {
  constexpr float kRounder =
      0x1.8p23f + 127;  // leaves n + 127, the biased exponent, in the low bits
  t = at_least(t, splat(-127));
  const Vec rounded = t + kRounder;
  return {t - (rounded - kRounder), Vec(Bits(rounded) << 23)};
}

// For x below 88. It is exactly 1 at 0 and exactly 0 at minus infinity, and keeps a NaN.
FASTALIGN_INLINE Vec exp(Vec x) {
  const Vec t = x * kLog2e;
#if defined(__AVX512F__)
  const Vec fraction = _mm512_reduce_ps(t, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(fma(exp2_slope(fraction), fraction, splat(1)), t - fraction);
#else
  const Split parts = split(t);
  return fma(exp2_slope(parts.fraction), parts.fraction, splat(1)) * parts.power;
#endif
}

// tanh |x| = -u / (2 + u) for u = exp(-2 |x|) - 1, which is formed without cancellation.
FASTALIGN_INLINE Vec tanh(Vec x) {
  const Bits sign = Bits(x) & 0x80000000;
  const Split parts = split(Vec(Bits(x) ^ sign) * (-2 * kLog2e));
  const Vec u = fma(exp2_slope(parts.fraction) * parts.fraction, parts.power, parts.power - 1);
  return Vec(Bits(-u / (2 + u)) ^ sign);
}

// The softcap's, from its tanh.
FASTALIGN_INLINE Vec slope(Vec tanh) { return at_least(fma(-tanh, tanh, splat(1)), Vec{}); }

FASTALIGN_INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

// exp(x) - 1 for |x| up to 0.35, by the Taylor series, whose first term is exact.
FASTALIGN_INLINE Vec small_expm1(Vec x) {
  Vec q = fma(splat(1 / 5040.f), x, splat(1 / 720.f));
  q = fma(q, x, splat(1 / 120.f));
  q = fma(q, x, splat(1 / 24.f));
  q = fma(q, x, splat(1 / 6.f));
  q = fma(q, x, splat(0.5f));
  return fma(q * x, x, x);
}

// For x in (-1, 0]. With 1 + x = 2^-k (1 + f) and 1 + f within a factor of sqrt 2 of 1, it is
// 2 atanh(s) - k ln 2 for s = f / (2 + f).
FASTALIGN_INLINE Vec log1p(Vec x) {
  const Bits bits = Bits(1 + x), k = (0x3fb504f3 - bits) >> 23;
  const Vec f = ((k == 0) | (x != x)) ? x : Vec(bits + (k << 23)) - 1, s = f / (2 + f),
            square = s * s;
  Vec q = fma(splat(2 / 9.f), square, splat(2 / 7.f));
  q = fma(q, square, splat(2 / 5.f));
  q = fma(q, square, splat(2 / 3.f));
  const Vec halvings = Vec(k | 0x4b000000) - 0x1p23f;
  return fma(halvings, splat(-1 / kLog2e), fma(q * square, s, 2 * s));
}

}  // namespace
}  // namespace fastalign::cpu

template <>
struct fastalign::Math<fastalign::cpu::Vec> {
  using Vec = cpu::Vec;
  static FASTALIGN_INLINE Vec fma(Vec a, Vec b, Vec c) { return cpu::fma(a, b, c); }
  static FASTALIGN_INLINE Vec exp(Vec x) { return cpu::exp(x); }
  static FASTALIGN_INLINE Vec at_least(Vec x, Vec bound) { return cpu::at_least(x, bound); }
};

namespace fastalign::cpu {
namespace {

using VecMoments = MomentsOf<Vec>;

// Adds a column that is no larger than `moments.max`, and returns its exp(z - max).
template <bool kExtras>
FASTALIGN_INLINE Vec add_column(VecMoments& moments, Vec z) {
  const Vec below = z - moments.max, e = exp(below);
  moments.add_other<kExtras>(at_least(below, splat(kFloor)), e);
  return e;
}

// `rows` points at the first of kLanes tokens in an array [kMomentRows, stride].
FASTALIGN_INLINE VecMoments load_lanes(const float* rows, int64_t stride) {
  VecMoments moments = {load(rows + kTarget * stride), load(rows + kMax * stride)};
  FASTALIGN_UNROLL
  for (int i = 0; i < kSums; ++i) moments.sums[i] = load(rows + (kSum + i) * stride);
  return moments;
}

FASTALIGN_INLINE void store_lanes(const VecMoments& moments, float* rows, int64_t stride) {
  store(rows + kTarget * stride, moments.target);
  store(rows + kMax * stride, moments.max);
  FASTALIGN_UNROLL
  for (int i = 0; i < kSums; ++i) store(rows + (kSum + i) * stride, moments.sums[i]);
}

// The gradient of a column other than the target; see `Coefficients`.
struct VecCoefficients {
  Vec max, log_sum, base, per_log, constant;

  FASTALIGN_INLINE Vec gradient(Vec z) const {
    const Vec logprob = (z - max) - log_sum;
    return fma(exp(logprob), fma(at_least(logprob, splat(kFloor)), per_log, base), constant);
  }
};

}  // namespace
}  // namespace fastalign::cpu
