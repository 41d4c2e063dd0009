// The passes over one slab. BLAS leaves its float32 products as [columns, tokens], the layout of
// the cache and of the gradient, so tokens lie across lanes and nothing is ever transposed.
//
// Block (x, y) takes the x-th tile of tokens and the y-th tile of columns. The whole tile is in
// flight at once and then stays in registers, so its maximum costs no second read.
#pragma once

#include "block.cuh"
#include "chunk.cuh"
#include "passes.h"
#include "sums.cuh"

namespace fastalign::cuda {

// A thread's share of a tile of type T: one chunk of tokens in each of `kColumns` columns.
template <class T>
struct Share {
  static constexpr int kTokens = kChunk<T>, kAcross = kTileTokens / kTokens;
  static constexpr int kSpacing = kThreads / kAcross, kColumns = kTileColumns / kSpacing;
  using Values = float[kColumns][kTokens];

  // The first token within the tile, and within the grid.
  __device__ __forceinline__ static int place() { return threadIdx.x % kAcross * kTokens; }
  __device__ __forceinline__ static int token() { return blockIdx.x * kTileTokens + place(); }
  __device__ __forceinline__ static int column(int i) {
    return blockIdx.y * kTileColumns + threadIdx.x / kAcross + i * kSpacing;
  }

  // Columns beyond the matrix give 0.
  __device__ __forceinline__ static void read(const Matrix& matrix, Values& values) {
    uint4 chunks[kColumns] = {};
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (column(i) < matrix.rows) chunks[i] = load_chunk(entry<T>(matrix, i, token()));
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) widen<T>(chunks[i], values[i]);
  }

  template <class Element>
  __device__ __forceinline__ static Element* entry(const Matrix& matrix, int i, int64_t token) {
    return static_cast<Element*>(matrix.data) + column(i) * matrix.stride + token;
  }

  // Whether this thread's tokens all lie in `matrix`, aligned in every column.
  template <class Element>
  __device__ __forceinline__ static bool is_wide(const Matrix& matrix) {
    return skew_of(static_cast<Element*>(matrix.data)) % kTokens == 0 &&
           matrix.stride % kTokens == 0 && token() + kTokens <= matrix.columns;
  }
};

using Products = Share<float>;

// The column of a token's target within the slab, or -1.
__device__ __forceinline__ int target_in(const Slab& slab, const Rows& rows, int64_t token) {
  const int64_t column = rows.targets[token] - slab.start;
  return 0 <= column && column < slab.weight.rows ? static_cast<int>(column) : -1;
}

// Turns products into logits before the softcap, and then into their tanh if there is one.
__device__ __forceinline__ void apply_head(const Rows& rows, const Slab& slab,
                                           Products::Values& values) {
#pragma unroll
  for (int i = 0; i < Products::kColumns; ++i) {
    const int column = Products::column(i);
    const float bias = slab.bias && column < slab.weight.rows ? slab.bias[column] : 0;
#pragma unroll
    for (float& value : values[i]) value = (value + bias) * rows.scale;
  }
  if (rows.softcap == 0) return;
  const float inverse = 1 / rows.softcap;
#pragma unroll
  for (auto& column : values) {
#pragma unroll
    for (float& value : column) value = tanhf(value * inverse);
  }
}

// What takes a result of `apply_head` to z.
__device__ __forceinline__ float factor_of(const Rows& rows, int64_t token) {
  return (rows.softcap == 0 ? 1 : rows.softcap) * rows.inverse_temperature[token];
}

// The softcap's derivative. It is 0 for a column that is masked with -inf.
__device__ __forceinline__ float slope_of(const Rows& rows, float tanh) {
  return rows.softcap == 0 ? 1 : fmaxf(fmaf(-tanh, tanh, 1), 0);
}

// Leaves this warp's part of a reduction over the tile's columns in `of_warp`.
template <class Combine>
__device__ __forceinline__ void post(float (&of_warp)[kWarps][kTileTokens], int j, float value,
                                     Combine combine) {
  value = warp_reduce<Products::kAcross>(value, combine);
  if (threadIdx.x % kLanes < Products::kAcross) {
    of_warp[threadIdx.x / kLanes][Products::place() + j] = value;
  }
}

template <class Combine>
__device__ __forceinline__ float collect(const float (&of_warp)[kWarps][kTileTokens], int place,
                                         Combine combine) {
  float value = of_warp[0][place];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, of_warp[warp][place]);
  return value;
}

// Writes the tile's moments to `partials`, its targets to `moments`, and its part of the cache.
template <class T, bool kExtras>
__global__ void __launch_bounds__(kThreads, 3)
    slab_forward_kernel(Rows rows, Slab slab, Matrix products, Cache cache, float* partials,
                        float* moments) {
  constexpr int kTokens = Products::kTokens, kColumns = Products::kColumns;
  __shared__ float maxima[kWarps][kTileTokens], sums[kExtras ? 4 : 1][kWarps][kTileTokens];
  __shared__ float to_tanh[kTileTokens];  // from z; keeping the tanh would double the registers
  const int64_t count = rows.hidden.rows;
  const int first = Products::token(), width = static_cast<int>(slab.weight.rows);

  Products::Values values;
  Products::read(products, values);
  apply_head(rows, slab, values);

#pragma unroll
  for (int j = 0; j < kTokens; ++j) {
    const int64_t token = first + j < count ? first + j : count - 1;  // padding is never written
    const int target = first + j < count ? target_in(slab, rows, token) : -1;
    const float factor = factor_of(rows, token);
    float max = kLowest, total = 0;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int column = Products::column(i);
      const float z = values[i][j] * factor;
      if (column == target) moments[kTarget * count + token] = z;
      if (column < width) total += z;
      values[i][j] = column < width && column != target ? z : -INFINITY;
      max = fmaxf(max, values[i][j]);
    }
    post(maxima, j, max, Larger());
    if constexpr (kExtras) post(sums[3], j, total, Add());
    if (threadIdx.x < Products::kAcross) to_tanh[Products::place() + j] = 1 / factor;
  }
  __syncthreads();

#pragma unroll
  for (int j = 0; j < kTokens; ++j) {
    Moments own = no_moments();
    own.max = collect(maxima, Products::place() + j, Larger());
    const float inverse = to_tanh[Products::place() + j];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const float z = values[i][j];
      values[i][j] = add_column<kExtras>(own, z) * slope_of(rows, z * inverse);
    }
    post(sums[0], j, own.sum, Add());
    if constexpr (kExtras) {
      post(sums[1], j, own.weighted, Add());
      post(sums[2], j, own.squares, Add());
    }
  }

  const int64_t parked = cache.values.columns;
  if (first < parked) {
    const bool wide = Products::is_wide<T>(cache.values);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (Products::column(i) >= width) continue;
      T* entry = Products::entry<T>(cache.values, i, first);
      if (wide) {
        store_wide(entry, values[i]);
      } else {
#pragma unroll
        for (int j = 0; j < kTokens; ++j) {
          if (first + j < parked) entry[j] = T(values[i][j]);
        }
      }
    }
  }
  __syncthreads();

  const int place = threadIdx.x;
  const int64_t token = int64_t{blockIdx.x} * kTileTokens + place;
  if (place >= kTileTokens || token >= count) return;
  Moments tile = no_moments();
  tile.max = collect(maxima, place, Larger());
  tile.sum = collect(sums[0], place, Add());
  if constexpr (kExtras) {
    tile.weighted = collect(sums[1], place, Add());
    tile.squares = collect(sums[2], place, Add());
    tile.total = collect(sums[3], place, Add());
  }
  store_moments(tile, partials + blockIdx.y * kMomentRows * count + token, count);
  if (token < parked) cache.maxima[blockIdx.y * parked + token] = tile.max;
}

// Folds every tile's moments into `moments`. A block takes a token for each lane, and its warps
// share the tiles, since a small batch has many tiles and few tokens.
__global__ void __launch_bounds__(kThreads)
    merge_tiles_kernel(const float* partials, int tiles, int64_t count, float* moments) {
  __shared__ float of_warp[kWarps][kMomentRows * kLanes];
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const int64_t token = int64_t{blockIdx.x} * kLanes + lane;
  Moments merged = no_moments();
  if (token < count) {
#pragma unroll 4
    for (int tile = warp; tile < tiles; tile += kWarps) {
      merged = merge(merged, load_moments(partials + tile * kMomentRows * count + token, count));
    }
  }
  store_moments(merged, &of_warp[warp][lane], kLanes);
  __syncthreads();
  if (warp > 0 || token >= count) return;
  for (int other = 1; other < kWarps; ++other) {
    merged = merge(merged, load_moments(&of_warp[other][lane], kLanes));
  }
  store_moments(merge(load_moments(moments + token, count), merged), moments + token, count);
}

// `own` points at a token's entry in the first row of an array [kCoefficientRows, stride].
__device__ __forceinline__ Coefficients load_coefficients(const float* own, int64_t stride) {
  return {own[kCoefficientMax * stride], own[kCoefficientLogSum * stride], own[kBase * stride],
          own[kPerLog * stride], own[kTargetGradient * stride]};
}

// Scales the cache to the gradient of the first `count` tokens. Padding gets 0.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    cached_gradient_kernel(Rows rows, Slab slab, Cache cache, const int64_t* slots, int64_t count,
                           const float* coefficients, Matrix out) {
  using Own = Share<T>;
  __shared__ float factors[kTileTokens], target_gradients[kTileTokens];
  __shared__ int targets[kTileTokens];
  const int first = Own::token();

  typename Own::Values values;
  if (!slots && Own::template is_wide<T>(cache.values) && first + Own::kTokens <= count) {
    Own::read(cache.values, values);
  } else {
#pragma unroll
    for (int j = 0; j < Own::kTokens; ++j) {
      const bool real = first + j < count;
      const int64_t slot = slots && real ? slots[first + j] : first + j;
#pragma unroll
      for (int i = 0; i < Own::kColumns; ++i) {
        const bool present = real && Own::column(i) < out.rows;
        values[i][j] = present ? float(*Own::template entry<T>(cache.values, i, slot)) : 0;
      }
    }
  }

  if (threadIdx.x < kTileTokens) {
    const int64_t token = int64_t{blockIdx.x} * kTileTokens + threadIdx.x;
    float factor = 0, target_gradient = 0;
    int target = -1;
    if (token < count) {
      const Coefficients c = load_coefficients(coefficients + token, rows.hidden.rows);
      const int64_t slot = slots ? slots[token] : token;
      const float max = cache.maxima[blockIdx.y * cache.values.columns + slot];
      factor = other_gradient<false>(c, max);
      target_gradient = c.target;
      target = target_in(slab, rows, token);
    }
    factors[threadIdx.x] = factor;
    target_gradients[threadIdx.x] = target_gradient;
    targets[threadIdx.x] = target;
  }
  __syncthreads();

#pragma unroll
  for (int j = 0; j < Own::kTokens; ++j) {
    const int place = Own::place() + j, target = targets[place];
    const float factor = factors[place], target_gradient = target_gradients[place];
#pragma unroll
    for (int i = 0; i < Own::kColumns; ++i) {
      values[i][j] = Own::column(i) == target ? target_gradient : values[i][j] * factor;
    }
  }
#pragma unroll
  for (int i = 0; i < Own::kColumns; ++i) {
    if (Own::column(i) < out.rows) store_wide(Own::template entry<T>(out, i, first), values[i]);
  }
}

// Turns the products of the last tokens into their gradient. Padding gets 0.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    recomputed_gradient_kernel(Rows rows, Slab slab, Matrix products, const float* coefficients,
                               Matrix out) {
  const int64_t count = rows.hidden.rows;
  const int64_t first = out.columns - products.columns + Products::token();
  Products::Values values;
  Products::read(products, values);
  apply_head(rows, slab, values);

#pragma unroll
  for (int j = 0; j < Products::kTokens; ++j) {
    const bool real = first + j < count;
    const int64_t token = real ? first + j : count - 1;
    const Coefficients c = load_coefficients(coefficients + token, count);
    const float factor = factor_of(rows, token);
    const int target = target_in(slab, rows, token);
#pragma unroll
    for (int i = 0; i < Products::kColumns; ++i) {
      float& value = values[i][j];
      const float other = other_gradient<true>(c, value * factor) * slope_of(rows, value);
      value = !real ? 0 : Products::column(i) == target ? c.target : other;
    }
  }
#pragma unroll
  for (int i = 0; i < Products::kColumns; ++i) {
    if (Products::column(i) < out.rows) store_wide(Products::entry<T>(out, i, first), values[i]);
  }
}

__global__ void __launch_bounds__(kThreads)
    finish_tokens_kernel(const float* moments, int64_t vocabulary, bool extras, Stats stats) {
  const int64_t token = thread_in_grid();
  if (token >= stats.count) return;
  finish(load_moments(moments + token, stats.count), vocabulary, extras, stats, token);
}

}  // namespace fastalign::cuda
