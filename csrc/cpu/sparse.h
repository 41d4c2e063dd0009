// The steps that touch a few rows of the head for each token. fastalign/backends/sparse.py
// describes them. Each result belongs to one task, so the thread count changes no bit.
#pragma once

#include "loops.h"

namespace fastalign::cpu {
namespace {

constexpr int kChains = 4;  // sums side by side, so that no instruction waits for the one before

template <class T>
float dot(const T* left, const T* right, int64_t size, const T* next) {
  Vec sums[kChains] = {};
  int64_t i = 0;
  for (; i + kChains * kLanes <= size; i += kChains * kLanes) {
    prefetch_range(reinterpret_cast<uintptr_t>(next + i), kChains * kLanes * sizeof(T));
    FASTALIGN_UNROLL
    for (int j = 0; j < kChains; ++j) {
      sums[j] = fma(load(left + i + j * kLanes), load(right + i + j * kLanes), sums[j]);
    }
  }
  for (; i < size; i += kLanes) {
    sums[0] = fma(load(left + i, size - i), load(right + i, size - i), sums[0]);
  }
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

void dot_rows(const Matrix& left, const Matrix& table, const int64_t* ids, int64_t width,
              float* out, int threads) {
  with_type(table.data, table.dtype, [&]<class T>(T* rows) {
    const int64_t all = left.rows * width;
    parallel_for(left.rows, threads_for(all * left.columns, threads), [&](int64_t token) {
      const T* own = static_cast<const T*>(left.data) + token * left.stride;
      for (int64_t i = token * width; i < (token + 1) * width; ++i) {
        const T* next = rows + larger(ids[smaller(i + 1, all - 1)], 0) * table.stride;
        out[i] = ids[i] < 0 ? 0 : dot(own, rows + ids[i] * table.stride, left.columns, next);
      }
    });
  });
}

// A bag is summed this many columns at a time, and this many rows before they join the total.
constexpr int kBagColumns = 1024, kBagRun = 128;

template <class T>
void sum_bag(const T* rows, int64_t stride, int64_t columns, const Bags& bags, int64_t bag,
             float* total) {
  const int64_t begin = bags.offsets[bag], end = bags.offsets[bag + 1];
  const int64_t bytes = round_up(columns, kLanes) * sizeof(float);
  alignas(64) float run[kBagColumns];
  memset(total, 0, bytes);
  for (int64_t first = begin; first < end; first += kBagRun) {
    float* sum = first == begin ? total : static_cast<float*>(memset(run, 0, bytes));
    for (int64_t i = first; i < smaller(first + kBagRun, end); ++i) {
      if (bags.indices[i] < 0) continue;
      const T* row = rows + bags.indices[i] * stride;
      const T* next = rows + larger(bags.indices[smaller(i + 1, end - 1)], 0) * stride;
      const Vec weight = splat(bags.weights[i]);
      for_vectors(columns, [&](int64_t j, int64_t lanes) FASTALIGN_INLINE_LAMBDA {
        prefetch(next + j, 0);
        store(sum + j, fma(load(row + j, lanes), weight, load(sum + j)));
      });
    }
    for (int64_t j = 0; sum == run && j < columns; j += kLanes) {
      store(total + j, load(total + j) + load(run + j));
    }
  }
}

void sum_bags(const Matrix& table, const Bags& bags, const Matrix& out, int threads) {
  const int64_t elements = (bags.offsets[out.rows] + out.rows) * out.columns;
  parallel_for_uneven(out.rows, threads_for(elements, threads), [&](int64_t bag) {
    [[maybe_unused]] const FlushSubnormals flush;
    alignas(64) float total[kBagColumns];
    for (int64_t first = 0; first < out.columns; first += kBagColumns) {
      const int64_t columns = smaller(kBagColumns, out.columns - first);
      with_type(table.data, table.dtype, [&](auto* rows) {
        sum_bag(rows + first, table.stride, columns, bags, bag, total);
      });
      with_type(out.data, out.dtype, [&](auto* to) {
        for_vectors(columns, [&](int64_t j, int64_t lanes) FASTALIGN_INLINE_LAMBDA {
          store(to + bag * out.stride + first + j, load(total + j), lanes);
        });
      });
    }
  });
}

}  // namespace
}  // namespace fastalign::cpu
