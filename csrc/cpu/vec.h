// The vector type. Arithmetic and comparisons are the compiler's own vector extensions; only what
// those lack is written for each instruction set.
#pragma once

#include <cstring>
#include <utility>

#include "common/portable.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__) && !defined(FASTALIGN_PORTABLE)
#define FASTALIGN_NEON
#include <arm_neon.h>
#endif

namespace fastalign::cpu {
namespace {

// kPanelVectors is the width of the matmul's register tile, whose height is 6.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kPanelVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kPanelVectors = 2;
#elif defined(FASTALIGN_NEON)
constexpr int kLanes = 4, kPanelVectors = 4;
#else
constexpr int kLanes = 4, kPanelVectors = 2;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
FASTALIGN_INLINE T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
FASTALIGN_INLINE void write(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

// Subtracting +0 changes no value, so the compiler leaves just the broadcast.
FASTALIGN_INLINE Vec splat(float x) { return x - Vec{}; }

#if defined(__AVX512F__)

FASTALIGN_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
FASTALIGN_INLINE Vec at_least(Vec x, Vec bound) { return _mm512_max_ps(bound, x); }
FASTALIGN_INLINE Bits extend(Halves x) { return Bits(_mm512_cvtepu16_epi32(__m256i(x))); }
FASTALIGN_INLINE Halves truncate(Bits x) { return Halves(_mm512_cvtepi32_epi16(__m512i(x))); }
FASTALIGN_INLINE Vec from_float16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
FASTALIGN_INLINE Halves to_float16(Vec x) {
  return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__AVX2__)

FASTALIGN_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
FASTALIGN_INLINE Vec at_least(Vec x, Vec bound) { return _mm256_max_ps(bound, x); }
FASTALIGN_INLINE Bits extend(Halves x) { return Bits(_mm256_cvtepu16_epi32(__m128i(x))); }
FASTALIGN_INLINE Halves truncate(Bits x) {
  const __m256i words = __m256i(x);
  return Halves(
      _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}
FASTALIGN_INLINE Vec from_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
FASTALIGN_INLINE Halves to_float16(Vec x) {
  return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(FASTALIGN_NEON)

FASTALIGN_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
FASTALIGN_INLINE Vec at_least(Vec x, Vec bound) { return x < bound ? bound : x; }
FASTALIGN_INLINE Bits extend(Halves x) { return vmovl_u16(x); }
FASTALIGN_INLINE Halves truncate(Bits x) { return vmovn_u32(x); }
FASTALIGN_INLINE Vec from_float16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
FASTALIGN_INLINE Halves to_float16(Vec x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

#else

FASTALIGN_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
FASTALIGN_INLINE Vec at_least(Vec x, Vec bound) { return x < bound ? bound : x; }
FASTALIGN_INLINE Bits extend(Halves x) { return __builtin_convertvector(x, Bits); }
FASTALIGN_INLINE Halves truncate(Bits x) { return __builtin_convertvector(x, Halves); }

// The exponents' biases differ by 112. A subnormal half is its mantissa times 2^-24, which is what
// 0.5 gains when that mantissa is put in its last bits.
FASTALIGN_INLINE Vec from_float16(Halves x) {
  const Bits bits = extend(x), size = bits & 0x7fff;
  const Bits normal = (size << 13) + (112u << 23), special = (size << 13) | 0x7f800000;
  const Bits subnormal = Bits(Vec(size | 0x3f000000) - 0.5f);
  const Bits magnitude = size < 0x400 ? subnormal : size < 0x7c00 ? normal : special;
  return Vec(magnitude | ((bits & 0x8000) << 16));
}

FASTALIGN_INLINE Halves to_float16(Vec x) {
  const Bits bits = Bits(x), size = bits & 0x7fffffff;
  const Bits normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const Bits subnormal = Bits(Vec(size) + 0.5f) - 0x3f000000;
  const Bits special = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits magnitude = size < (113u << 23) ? subnormal : size < (143u << 23) ? normal : special;
  return truncate(magnitude | ((bits >> 16) & 0x8000));
}

#endif

#if defined(__AVX512BF16__)
FASTALIGN_INLINE Halves to_bfloat16(Vec x) { return Halves(_mm512_cvtneps_pbh(x)); }
#else
FASTALIGN_INLINE Halves to_bfloat16(Vec x) {
  const Bits bits = Bits(x), nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return truncate(x == x ? nearest_even : Bits{} + 0x7fc0);
}
#endif

FASTALIGN_INLINE Vec load(const float* from) { return read<Vec>(from); }
FASTALIGN_INLINE Vec load(const Float16* from) { return from_float16(read<Halves>(from)); }
FASTALIGN_INLINE Vec load(const BFloat16* from) { return Vec(extend(read<Halves>(from)) << 16); }
FASTALIGN_INLINE void store(float* to, Vec x) { write(to, x); }
FASTALIGN_INLINE void store(Float16* to, Vec x) { write(to, to_float16(x)); }
FASTALIGN_INLINE void store(BFloat16* to, Vec x) { write(to, to_bfloat16(x)); }

// The first `count` lanes, `stride` elements apart. The other lanes load as 0 and are not stored.
template <class T>
FASTALIGN_INLINE Vec load(const T* from, int64_t count, int64_t stride = 1) {
  if (count >= kLanes && stride == 1) return load(from);
  T lanes[kLanes] = {};
  for (int lane = 0; lane < kLanes && lane < count; ++lane) lanes[lane] = from[lane * stride];
  return load(lanes);
}

template <class T>
FASTALIGN_INLINE void store(T* to, Vec x, int64_t count, int64_t stride = 1) {
  if (count >= kLanes && stride == 1) return store(to, x);
  T lanes[kLanes];
  store(lanes, x);
  for (int lane = 0; lane < kLanes && lane < count; ++lane) to[lane * stride] = lanes[lane];
}

// The even lanes of `a` and then of `b`, or their odd lanes.
template <int kOdd, size_t... kLane>
FASTALIGN_INLINE Vec every_other(Vec a, Vec b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * kLane + kOdd)...);
#else
  return __builtin_shuffle(a, b, Bits{(2 * kLane + kOdd)...});
#endif
}

// Lane i is the sum of the lanes of `vectors[i]`, which are overwritten.
FASTALIGN_INLINE Vec sum_each(Vec (&vectors)[kLanes]) {
  constexpr std::make_index_sequence<kLanes> lanes;
  FASTALIGN_UNROLL
  for (int count = kLanes / 2; count > 0; count /= 2) {
    FASTALIGN_UNROLL
    for (int i = 0; i < count; ++i) {
      const Vec a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = every_other<0>(a, b, lanes) + every_other<1>(a, b, lanes);
    }
  }
  return vectors[0];
}

// Lane j of vector i becomes lane i of vector j. Each round rotates the bits of that index by one.
FASTALIGN_INLINE void transpose_lanes(Vec (&vectors)[kLanes]) {
  constexpr std::make_index_sequence<kLanes> lanes;
  FASTALIGN_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
    FASTALIGN_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = every_other<0>(vectors[2 * i], vectors[2 * i + 1], lanes);
      next[i + kLanes / 2] = every_other<1>(vectors[2 * i], vectors[2 * i + 1], lanes);
    }
    FASTALIGN_UNROLL
    for (int i = 0; i < kLanes; ++i) vectors[i] = next[i];
  }
}

FASTALIGN_INLINE float sum_lanes(Vec x) {
  double sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return static_cast<float>(sum);
}

}  // namespace
}  // namespace fastalign::cpu
