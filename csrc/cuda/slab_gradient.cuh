// A slab's gradient, from the cache or from its products.
#pragma once

#include "sums.cuh"
#include "tile.cuh"

namespace fastalign::cuda {

// `own` points at a token's entry in the first row of an array [kCoefficientRows, stride].
__device__ __forceinline__ Coefficients load_coefficients(const float* own, int64_t stride) {
  return {own[kCoefficientMax * stride], own[kCoefficientLogSum * stride], own[kBase * stride],
          own[kPerLog * stride],         own[kTargetGradient * stride],    own[kConstant * stride]};
}

// Scales the cache to the gradient of the first `count` tokens. Padding gets 0.
template <class T>
__global__ void __launch_bounds__(kThreads, kResidentTiles<T>)
    cached_gradient_kernel(Rows rows, Slab slab, Cache cache, const int64_t* slots, int64_t count,
                           const float* coefficients, Matrix out) {
  using Own = Share<T>;
  __shared__ float factors[kTileTokens], constants[kTileTokens], target_gradients[kTileTokens];
  __shared__ int targets[kTileTokens], staged_slots[kTileTokens];
  const int first = Own::token();
  const bool wide =
      !slots && Own::template is_wide<T>(cache.values) && first + Own::kTokens <= count;

  typename Own::Chunks chunks = {};
  if (wide) Own::fetch(cache.values, chunks);
  if (threadIdx.x < kTileTokens) {
    const int64_t token = staged_token();
    float factor = 0, constant = 0, target_gradient = 0;
    int target = -1, slot = -1;
    if (token < count) {
      const Coefficients c = load_coefficients(coefficients + token, rows.hidden.rows);
      slot = static_cast<int>(slots ? slots[token] : token);
      factor = other_gradient<false>(c, cache.maxima[blockIdx.y * cache.tokens() + slot]);
      constant = c.constant;
      target_gradient = c.target;
      target = target_in(slab, rows, token);
    }
    factors[threadIdx.x] = factor;
    constants[threadIdx.x] = constant;
    target_gradients[threadIdx.x] = target_gradient;
    targets[threadIdx.x] = target;
    staged_slots[threadIdx.x] = slot;
  }
  __syncthreads();

  typename Own::Values values;
  if (wide) {
#pragma unroll
    for (int i = 0; i < Own::kColumns; ++i) widen<T>(chunks[i], values[i]);
  } else {
#pragma unroll
    for (int j = 0; j < Own::kTokens; ++j) {
      const int slot = staged_slots[Own::place() + j];
#pragma unroll
      for (int i = 0; i < Own::kColumns; ++i) {
        const bool present = slot >= 0 && Own::has(out, i);
        values[i][j] = present ? float(*Own::template entry<T>(cache.values, i, slot)) : 0;
      }
    }
  }
#pragma unroll
  for (int j = 0; j < Own::kTokens; ++j) {
    const int place = Own::place() + j, target = targets[place];
    const float factor = factors[place], constant = constants[place];
    const float target_gradient = target_gradients[place];
#pragma unroll
    for (int i = 0; i < Own::kColumns; ++i) {
      values[i][j] =
          Own::column(i) == target ? target_gradient : fmaf(values[i][j], factor, constant);
    }
  }
  Own::template write<T>(out, first, values);
}

// Turns the products of the last tokens into their gradient. Padding gets 0.
template <class T>
__global__ void __launch_bounds__(kThreads, kResidentTiles<T>)
    recomputed_gradient_kernel(Rows rows, Slab slab, Matrix products, const float* coefficients,
                               Matrix out) {
  __shared__ Coefficients staged[kTileTokens];
  __shared__ float factors[kTileTokens];
  __shared__ int targets[kTileTokens];
  const int64_t count = rows.hidden.rows, skipped = out.columns - products.columns;
  const int64_t first = skipped + Products::token(), token = skipped + staged_token();

  Products::Chunks chunks;
  Products::fetch(products, chunks);
  if (threadIdx.x < kTileTokens) {
    const bool real = token < count;
    staged[threadIdx.x] = real ? load_coefficients(coefficients + token, count) : Coefficients{};
    factors[threadIdx.x] = real ? factor_of(rows, token) : 0;
    targets[threadIdx.x] = real ? target_in(slab, rows, token) : -1;
  }
  Products::Values values;
  apply_head(rows, slab, chunks, values);
  __syncthreads();

#pragma unroll
  for (int j = 0; j < Products::kTokens; ++j) {
    const Coefficients c = staged[Products::place() + j];
    const float factor = factors[Products::place() + j];
#pragma unroll
    for (auto& column : values) {
      column[j] = other_gradient<true>(c, column[j] * factor) * slope_of(rows, column[j]);
    }
  }
  if (slab.factors) {
#pragma unroll
    for (int i = 0; i < Products::kColumns; ++i) {
      const float factor = Products::has(products, i) ? slab.factors[Products::column(i)] : 0;
#pragma unroll
      for (float& value : values[i]) value *= factor;
    }
  }
#pragma unroll
  for (int j = 0; j < Products::kTokens; ++j) {
    const bool real = first + j < count;
    const int place = Products::place() + j, target = targets[place];
    const float at_target = staged[place].target;
#pragma unroll
    for (int i = 0; i < Products::kColumns; ++i) {
      values[i][j] = !real ? 0 : Products::column(i) == target ? at_target : values[i][j];
    }
  }
  Products::write<T>(out, first, values);
}

}  // namespace fastalign::cuda
