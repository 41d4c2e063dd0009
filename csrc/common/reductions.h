// The sums over the vocabulary, declared once for the CPU and the CUDA kernels, which loop over
// them. They are those of fastalign/backends/moments.py, in the same order.
//
// V is a number or a vector of them. A declaration has:
//
//   add(own, below, exp)             `own` plus a column's term, from z - max and its exponential
//   rebase(own, sum, drop, factor)   `own` once every z - max has changed by drop = log(factor)
//   result(own, softmax)             the token's statistic, with the target's term in `own`
//
// A sum that does not depend on the maximum derives from `OfLogits`, and comes after the others.
#pragma once

#include "portable.h"

namespace fastalign {

// The functions that V's operators lack. csrc/cpu/vec_math.h has those of a vector.
template <class V>
struct Math;

template <>
struct Math<float> {
  static FASTALIGN_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }
  static FASTALIGN_INLINE float exp(float x) { return expf(x); }
  static FASTALIGN_INLINE float at_least(float x, float y) { return fastalign::at_least(x, y); }
};

template <>
struct Math<double> {
  static FASTALIGN_INLINE double fma(double a, double b, double c) { return a * b + c; }
  static FASTALIGN_INLINE double exp(double x) { return ::exp(x); }
  static FASTALIGN_INLINE double at_least(double x, double y) { return x < y ? y : x; }
};

// Of a token's whole vocabulary. `sum` is that of exp(z - max).
struct Softmax {
  float sum, log_sum, vocabulary;
};

struct FromMaximum {
  static constexpr bool kOfLogits = false;
};

// Its `add` gets z itself as `below`, for the target too. Padding has z = 0, and must add nothing.
struct OfLogits {
  static constexpr bool kOfLogits = true;
  template <class V>
  static FASTALIGN_INLINE V rebase(V own, V, V, V) {
    return own;
  }
};

struct Normalizer : FromMaximum {
  template <class V>
  static FASTALIGN_INLINE V add(V own, V, V exp) {
    return own + exp;
  }
  template <class V>
  static FASTALIGN_INLINE V rebase(V own, V, V, V factor) {
    return factor * own;
  }
  static FASTALIGN_INLINE float result(float, Softmax softmax) { return softmax.log_sum; }
};

struct Entropy : FromMaximum {
  template <class V>
  static FASTALIGN_INLINE V add(V own, V below, V exp) {
    return Math<V>::fma(exp, below, own);
  }
  template <class V>
  static FASTALIGN_INLINE V rebase(V own, V sum, V drop, V factor) {
    return factor * Math<V>::fma(drop, sum, own);
  }
  static FASTALIGN_INLINE float result(float own, Softmax softmax) {
    return softmax.log_sum - own / softmax.sum;
  }
};

struct LogSumOfSquares : FromMaximum {
  template <class V>
  static FASTALIGN_INLINE V add(V own, V, V exp) {
    return Math<V>::fma(exp, exp, own);
  }
  template <class V>
  static FASTALIGN_INLINE V rebase(V own, V, V, V factor) {
    return factor * factor * own;
  }
  static FASTALIGN_INLINE float result(float own, Softmax softmax) {
    return logf(own) - 2 * softmax.log_sum;
  }
};

struct MeanLogit : OfLogits {
  template <class V>
  static FASTALIGN_INLINE V add(V own, V z, V) {
    return own + z;
  }
  static FASTALIGN_INLINE float result(float own, Softmax softmax) {
    return own / softmax.vocabulary;
  }
};

// Applies each declaration to its own element of `sums`. Only the first is taken without extras.
template <class... Each>
struct ReductionList {
  static constexpr int kCount = sizeof...(Each), kFromMaximum = (!Each::kOfLogits + ...);

  template <int kBegin, int kEnd, class V>
  static FASTALIGN_INLINE void add(V* sums, V below, V exp) {
    int i = 0;
    ((sums[i] = kBegin <= i && i < kEnd ? Each::add(sums[i], below, exp) : sums[i], ++i), ...);
  }

  template <class V>
  static FASTALIGN_INLINE void rebase(V* sums, V drop, V factor) {
    const V sum = sums[0];
    int i = 0;
    ((sums[i] = Each::rebase(sums[i], sum, drop, factor), ++i), ...);
  }

  static FASTALIGN_INLINE void to_results(float* sums, Softmax softmax) {
    int i = 0;
    ((sums[i] = Each::result(sums[i], softmax), ++i), ...);
  }
};

using Reductions = ReductionList<Normalizer, Entropy, LogSumOfSquares, MeanLogit>;

}  // namespace fastalign
