// The per-slab steps of the slab schedule, for n tokens, H hidden units and c columns.
//
//   product                       A, broadcast         B, in panels
//   logits[c, n] = W · hiddenᵀ    the head, in place   the hidden states, packed once
//   dW[c, H] = G · hidden         G by rows            the hidden states, packed once
//   dh[n, H] += Gᵀ · W            G in panels          the head, packed a block at a time
//
// The last two sum over different dimensions of G, so it is kept in both layouts. Each element of
// a result belongs to one task, so there are no atomics and the thread count changes no bit.
#pragma once

#include "kernels.h"
#include "matmul.h"
#include "tile.h"

namespace fastalign::cpu {
namespace {

// A slab's scratch memory should stay in the last-level cache.
constexpr int64_t kScratchBytes = int64_t{16} << 20;

// T is the type of the hidden states and the head.
template <class Cells, class T>
class Slabs final : public SlabKernels {
  using Element = typename Cells::Element;

 public:
  Slabs(const Rows& rows, int threads)
      : rows_(rows),
        tokens_(rows.hidden.rows),
        hidden_(rows.hidden.columns),
        groups_(blocks(tokens_, kGroup)),
        // One more line, so that the rows of a power-of-two size do not share cache sets.
        gradient_stride_(groups_ * kGroup + kCacheLine / sizeof(Element)),
        threads_(threads) {}

  int64_t width() const override {
    const int64_t column_bytes = (2 * groups_ * kGroup + hidden_) * sizeof(Element);
    const int64_t for_threads = blocks(8 * threads_, groups_);
    return kTile *
           smaller(larger(kScratchBytes / column_bytes / kTile, larger(for_threads, 4)), 64);
  }

  int64_t hidden_grad_stride() const override { return round_up(hidden_, 2 * kLanes) + kLanes; }

  void forward(const Slab& slab, float* moments, const Cache& cache, bool extras,
               const Squares& squares) override {
    const int64_t tiles = blocks(slab.weight.rows, kTile);
    float* parts = parts_.reserve(tiles * groups_ * kPartCells);
    pack_tokens();
    parallel_for(tiles * groups_, threads(slab), [&](int64_t task) {
      Tile tile(rows_, slab, task / groups_, task % groups_);
      float* part = parts + task * kPartCells;
      const int64_t cached = smaller(tile.tokens, cache.tokens() - tile.token);
      if (cached <= 0) {
        multiply(tile, [](int64_t, int64_t) {});
        if (!squares.sums)
          return extras ? tile.measure<true, false>(part) : tile.measure<false, false>(part);
        extras ? tile.measure<true, true>(part) : tile.measure<false, true>(part);
        return tile.note_squares(part, moments, squares);
      }
      const int64_t stride = cache.values.stride;
      T* corner = data(cache.values) + tile.column * stride + tile.token;
      multiply(tile, prefetcher(corner, stride, cached));
      extras ? tile.measure<true, true>(part) : tile.measure<false, true>(part);
      write_rows(tile.values[0], tile.columns, cached, corner, stride);
      memcpy(cache.maxima + tile.index * cache.tokens() + tile.token, part + kMax * kGroup,
             cached * sizeof(float));
    });
    parallel_for(groups_, threads_for(tiles * tokens_ * kMomentRows, threads_),
                 [&](int64_t group) { fold(parts, tiles, group, moments); });
  }

  void gradient(const Slab& slab, const float* coefficients, const Cache& cache,
                const int64_t* slots, int64_t cached) override {
    columns_ = slab.weight.rows;
    const int64_t panel_cells = cells(columns_) * kPanel;
    gradient_rows_.reserve(columns_ * gradient_stride_ / Cells::kElements);
    float* panels = gradient_panels_.reserve(blocks(tokens_, kPanel) * panel_cells);
    if (cached < tokens_) pack_tokens();
    parallel_for(blocks(columns_, kTile) * groups_, threads(slab), [&](int64_t task) {
      Tile tile(rows_, slab, task / groups_, task % groups_);
      Element* corner = gradient_row(tile.column) + tile.token;
      if (tile.token + tile.tokens <= cached) {
        tile.read_cache(data(cache.values), cache, slots, coefficients);
      } else {
        multiply(tile, prefetcher(corner, gradient_stride_, tile.tokens));
        tile.differentiate(coefficients);
      }
      tile.add_targets(coefficients);
      write_rows(tile.values[0], tile.columns, round_up(tile.tokens, kLanes), corner,
                 gradient_stride_);
      pack_rows<Cells>(corner, gradient_stride_, tile.columns, tile.tokens,
                       panels + tile.token / kPanel * panel_cells + cells(tile.column) * kPanel,
                       panel_cells);
    });
  }

  // The blocks of kGroup hidden units by kGroup tokens are split equally among the threads. Each
  // packs its own part of the head, which stays in its core's cache while it loops over the tokens.
  void add_hidden_grad(const Slab& slab, float* out) override {
    const int64_t all = blocks(hidden_, kGroup) * groups_;
    const int64_t runs = smaller(all, threads(slab));
    float* packed = weight_panels_.reserve(runs * kDepth * kGroup);
    parallel_for(runs, threads(slab), [&](int64_t run) {
      const int64_t begin = all * run / runs, end = all * (run + 1) / runs;
      const int64_t step =
          blocks(cells(columns_), blocks(cells(columns_), kDepth)) * Cells::kElements;
      const Matrix& weight = slab.weight;
      for (int64_t column = 0; column < columns_; column += step) {
        for (int64_t block = begin; block < end;) {
          const int64_t unit = block / groups_ * kGroup, first = block % groups_;
          const int64_t last = smaller(groups_, first + end - block);
          block += last - first;
          const int64_t next = block < end
                                   ? column * weight.stride + unit + kGroup
                                   : (column + step) * weight.stride + begin / groups_ * kGroup;
          add_block(weight, column, smaller(step, columns_ - column), unit, first * kGroup,
                    smaller(last * kGroup, tokens_), next, packed + run * kDepth * kGroup, out);
        }
      }
    });
  }

  void write_weight_grad(const Matrix& out) override {
    const int64_t unit_groups = blocks(hidden_, kGroup), group_cells = cells(tokens_) * kGroup;
    pack_units();
    const int64_t tasks = blocks(columns_, kTile) * unit_groups;
    const int threads = threads_for(columns_ * hidden_ * blocks(tokens_, kLanes), threads_);
    with_type(out.data, out.dtype, [&](auto* to) {
      parallel_for(tasks, threads, [&](int64_t task) {
        const int64_t column = task / unit_groups * kTile, group = task % unit_groups;
        const int64_t units = smaller(kGroup, hidden_ - group * kGroup), stride = out.stride;
        auto* corner = to + column * stride + group * kGroup;
        alignas(64) float sums[kTile][kGroup];
        multiply_rows<Cells>(gradient_row(column), gradient_stride_,
                             smaller(kTile, columns_ - column), round_up(tokens_, Cells::kElements),
                             unit_panels_.data() + group * group_cells, units, sums[0],
                             [&](int64_t row, int64_t count) {
                               write_rows(sums[row], count, units, corner + row * stride, stride);
                               prefetcher(corner + kGroup, stride, kGroup)(row, count);
                             });
      });
    });
  }

  void write_bias_grad(float* out) override {
    parallel_for(columns_, threads_for(columns_ * tokens_, threads_), [&](int64_t column) {
      constexpr int kRun = 16 * kLanes;  // short enough for a plain sum
      Vec sum = {}, residual = {};
      for (int64_t first = 0; first < tokens_; first += kRun) {
        Vec run = {};
        for (int64_t i = first; i < smaller(first + kRun, tokens_); i += kLanes) {
          run += load(gradient_row(column) + i);
        }
        add_compensated(sum, residual, run);
      }
      out[column] = sum_lanes(sum);
    });
  }

 private:
  static constexpr int kPartCells = kMomentRows * kGroup;

  static constexpr int64_t cells(int64_t elements) { return blocks(elements, Cells::kElements); }
  static T* data(const Matrix& matrix) { return static_cast<T*>(matrix.data); }

  int threads(const Slab& slab) const {
    return threads_for(slab.weight.rows * hidden_ * blocks(tokens_, kLanes), threads_);
  }

  Element* gradient_row(int64_t column) const {
    return reinterpret_cast<Element*>(gradient_rows_.data()) + column * gradient_stride_;
  }

  // The hidden states as B, with tokens across the lanes.
  void pack_tokens() {
    if (token_panels_.data()) return;
    const int64_t group_cells = cells(hidden_) * kGroup, stride = rows_.hidden.stride;
    float* panels = token_panels_.reserve(groups_ * group_cells);
    parallel_for(groups_, threads_for(tokens_ * hidden_, threads_), [&](int64_t group) {
      pack_columns<Cells>(data(rows_.hidden) + group * kGroup * stride, stride,
                          smaller(kGroup, tokens_ - group * kGroup), hidden_,
                          panels + group * group_cells);
    });
  }

  // The hidden states as B, with hidden units across the lanes.
  void pack_units() {
    if (unit_panels_.data()) return;
    const int64_t unit_groups = blocks(hidden_, kGroup), depth = cells(tokens_);
    float* panels = unit_panels_.reserve(unit_groups * depth * kGroup);
    parallel_for(unit_groups, threads_for(tokens_ * hidden_, threads_), [&](int64_t group) {
      const int64_t unit = group * kGroup;
      pack_rows<Cells>(data(rows_.hidden) + unit, rows_.hidden.stride, tokens_,
                       smaller(kGroup, hidden_ - unit), panels + unit * depth, depth * kPanel);
    });
  }

  // For `multiply_rows`: fetches the rows of `count` elements that match those just finished.
  template <class U>
  static auto prefetcher(const U* corner, int64_t stride, int64_t count) {
    return [=](int64_t row, int64_t rows) {
      for (int64_t r = row; r < row + rows; ++r) {
        prefetch_range(corner, r * stride * sizeof(U), count * sizeof(U));
      }
    };
  }

  template <class Finished>
  void multiply(Tile& tile, const Finished& finished) const {
    const Matrix& weight = tile.slab.weight;
    multiply_rows<Cells>(data(weight) + tile.column * weight.stride, weight.stride, tile.columns,
                         hidden_, token_panels_.data() + tile.token * cells(hidden_), tile.tokens,
                         tile.values[0], finished);
  }

  // Adds `columns` columns' share of dh, for one group of units and the tokens in [first, last).
  // Meanwhile it fetches the block of the head that starts at element `next`.
  void add_block(const Matrix& weight, int64_t column, int64_t columns, int64_t unit, int64_t first,
                 int64_t last, int64_t next, float* packed, float* out) const {
    const int64_t units = smaller(kGroup, hidden_ - unit), stride = hidden_grad_stride();
    const Panels b = {packed, cells(columns) * kPanel, cells(columns)};
    pack_rows<Cells>(data(weight) + column * weight.stride + unit, weight.stride, columns, units,
                     packed, b.panel_cells);
    const auto panel = [&](int64_t token) {
      return gradient_panels_.data() + token * cells(columns_) + cells(column) * kPanel;
    };
    for (int64_t token = first, fetched = 0; token < last; token += kPanel) {
      const float* following = panel(token + kPanel < last ? token + kPanel : 0);
      for (int64_t r = 0, height = smaller(kPanel, last - token); r < height; r += kStrip) {
        const int64_t rows = smaller(kStrip, height - r);
        for (; fetched * (last - first) < columns * (token + r + rows - first); ++fetched) {
          prefetch_range(weight.data, (next + fetched * weight.stride) * sizeof(T),
                         kGroup * sizeof(T));
        }
        multiply_strip<Cells>(
            {reinterpret_cast<const char*>(panel(token) + r), 4, 4 * kPanel}, rows, b, units,
            {out + (token + r) * stride + unit, stride, true},
            {reinterpret_cast<uintptr_t>(following + r * b.depth), 4 * b.depth, 4});
      }
    }
  }

  // Merges a group's tiles into its running moments. Taking them one by one, in order, makes the
  // result independent of the slabs' width.
  void fold(const float* parts, int64_t tiles, int64_t group, float* moments) const {
    const int64_t first = group * kGroup, end = smaller(first + kGroup, tokens_);
    for (int64_t token = first; token < end; token += kLanes) {
      const int64_t count = smaller(kLanes, end - token);
      alignas(64) float running[kRunningRows * kLanes];
      const auto row = [&](int index) { return running + index * kLanes; };
      for (int i = 0; i < kRunningRows; ++i)
        store(row(i), load(moments + i * tokens_ + token, count));
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const float* from = parts + (tile * groups_ + group) * kPartCells + (token - first);
        for (int lane = 0; lane < count; ++lane) {
          raise_running_max(running + lane, kLanes, from[kMax * kGroup + lane]);
        }
        VecMoments part = load_lanes(from, kGroup);
        part.rebase(load(row(kMax)));
        store(row(kTarget), load(row(kTarget)) + part.target);
        FASTALIGN_UNROLL
        for (int i = 0; i < kSums; ++i) {
          Vec sum = load(row(kSum + i)), residual = load(row(kResidual + i));
          add_compensated(sum, residual, part.sums[i]);
          store(row(kSum + i), sum);
          store(row(kResidual + i), residual);
        }
      }
      for (int i = 0; i < kRunningRows; ++i)
        store(moments + i * tokens_ + token, load(row(i)), count);
    }
  }

  const Rows rows_;
  const int64_t tokens_, hidden_, groups_, gradient_stride_;
  const int threads_;
  int64_t columns_ = 0;  // of the slab whose gradient is held
  Buffer token_panels_, unit_panels_, weight_panels_, gradient_rows_, gradient_panels_, parts_;
};

SlabKernels* new_slab_kernels(const Rows& rows, int threads) {
#if defined(__AVX512BF16__)
  using BFloat16Cells = PairCells;
#else
  using BFloat16Cells = FloatCells;
#endif
  if (rows.hidden.dtype == Dtype::kBFloat16)
    return new Slabs<BFloat16Cells, BFloat16>(rows, threads);
  if (rows.hidden.dtype == Dtype::kFloat16) return new Slabs<FloatCells, Float16>(rows, threads);
  return new Slabs<FloatCells, float>(rows, threads);
}

}  // namespace
}  // namespace fastalign::cpu
