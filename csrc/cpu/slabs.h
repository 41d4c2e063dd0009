// The per-slab steps of the slab schedule, for n tokens, H hidden units and c columns.
//
//   product                       A, broadcast         B, in panels
//   logits[c, n] = W · hiddenᵀ    the head, in place   the hidden states, packed once
//   dW[c, H] = G · hidden         G by rows            the hidden states, packed once
//   dh[n, H] += Gᵀ · W            G in panels          the head, packed for each slab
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
constexpr int64_t kScratchBytes = int64_t{12} << 20;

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

  void forward(const Slab& slab, float* moments, const Cache& cache, bool extras) override {
    const int64_t tiles = blocks(slab.weight.rows, kTile);
    float* parts = parts_.reserve(tiles * groups_ * kPartCells);
    pack_tokens();
    parallel_for(tiles * groups_, threads(slab), [&](int64_t task) {
      Tile tile(rows_, slab, task / groups_, task % groups_);
      multiply(tile);
      float* part = parts + task * kPartCells;
      const int64_t parked = smaller(tile.tokens, cache.values.columns - tile.token);
      if (parked <= 0) {
        return extras ? tile.measure<true, false>(part) : tile.measure<false, false>(part);
      }
      extras ? tile.measure<true, true>(part) : tile.measure<false, true>(part);
      const int64_t stride = cache.values.stride;
      tile.write(data(cache.values) + tile.column * stride + tile.token, stride, parked);
      memcpy(cache.maxima + tile.index * cache.values.columns + tile.token, part + kMax * kGroup,
             parked * sizeof(float));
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
      if (tile.token + tile.tokens <= cached) {
        tile.unpark(data(cache.values), cache, slots, coefficients);
      } else {
        multiply(tile);
        tile.differentiate(coefficients);
      }
      tile.add_targets(coefficients);
      Element* corner = gradient_row(tile.column) + tile.token;
      tile.write(corner, gradient_stride_, round_up(tile.tokens, kLanes));
      pack_rows<Cells>(corner, gradient_stride_, tile.columns, tile.tokens,
                       panels + tile.token / kPanel * panel_cells, panel_cells, cells(tile.column));
    });
  }

  void add_hidden_grad(const Slab& slab, float* out) override {
    const int64_t depth = cells(columns_), panel_cells = depth * kPanel;
    const int64_t step = blocks(depth, blocks(depth, kDepth)), stride = hidden_grad_stride();
    const float* weights = pack_panels(slab.weight, weight_panels_);
    for (int64_t k = 0; k < depth; k += step) {
      parallel_for(blocks(hidden_, kGroup) * groups_, threads(slab), [&](int64_t task) {
        const int64_t unit = task / groups_ * kGroup, first = task % groups_ * kGroup;
        const Panels b = {weights + unit / kPanel * panel_cells + k * kPanel, panel_cells,
                          smaller(step, depth - k)};
        const int64_t end = smaller(first + kGroup, tokens_);
        for (int64_t panel = first; panel < end; panel += kPanel) {
          const float* a = gradient_panels_.data() + panel / kPanel * panel_cells + k * kPanel;
          const float* next =
              panel + kPanel < tokens_ ? a + panel_cells : a - panel / kPanel * panel_cells;
          for (int64_t r = 0; r < smaller(kPanel, end - panel); r += kStrip) {
            const int64_t rows = smaller(kStrip, smaller(kPanel, end - panel) - r);
            multiply_strip<Cells>({reinterpret_cast<const char*>(a + r), 4, 4 * kPanel}, rows, b,
                                  smaller(kGroup, hidden_ - unit),
                                  {out + (panel + r) * stride + unit, stride, true},
                                  {next + r * b.depth, 4 * rows});
          }
        }
      });
    }
  }

  void write_weight_grad(const Matrix& out) override {
    if (!hidden_panels_.data()) pack_panels(rows_.hidden, hidden_panels_);
    const int64_t unit_groups = blocks(hidden_, kGroup), panel_cells = cells(tokens_) * kPanel;
    const int64_t tasks = blocks(columns_, kTile) * unit_groups;
    parallel_for(
        tasks, threads_for(columns_ * tokens_ * hidden_ / kLanes, threads_), [&](int64_t task) {
          const int64_t column = task / unit_groups * kTile, unit = task % unit_groups * kGroup;
          const int64_t columns = smaller(kTile, columns_ - column),
                        units = smaller(kGroup, hidden_ - unit);
          alignas(64) float sums[kTile][kGroup];
          multiply_rows<Cells>(gradient_row(column), gradient_stride_, columns,
                               round_up(tokens_, Cells::kElements),
                               hidden_panels_.data() + unit / kPanel * panel_cells, units, sums[0]);
          with_type(out.data, out.dtype, [&](auto* to) {
            for (int64_t v = 0; v < columns; ++v) {
              for (int64_t j = 0; j < units; j += kLanes) {
                store(to + (column + v) * out.stride + unit + j, load(&sums[v][j]), units - j);
              }
            }
          });
        });
  }

  void write_bias_grad(float* out) override {
    parallel_for(columns_, threads_for(columns_ * tokens_, threads_), [&](int64_t column) {
      Vec sum = {};
      for (int64_t i = 0; i < tokens_; i += kLanes) sum += load(gradient_row(column) + i);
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

  // A matrix [rows, H] as B, with hidden units across the lanes.
  const float* pack_panels(const Matrix& matrix, Buffer& buffer) const {
    constexpr int kRows = 32;
    const int64_t panel_cells = cells(matrix.rows) * kPanel;
    float* panels = buffer.reserve(blocks(hidden_, kPanel) * panel_cells);
    const int threads = threads_for(matrix.rows * hidden_, threads_);
    parallel_for(blocks(matrix.rows, kRows), threads, [&](int64_t task) {
      const int64_t row = task * kRows;
      pack_rows<Cells>(data(matrix) + row * matrix.stride, matrix.stride,
                       smaller(kRows, matrix.rows - row), hidden_, panels, panel_cells, cells(row));
    });
    return panels;
  }

  void multiply(Tile& tile) const {
    const Matrix& weight = tile.slab.weight;
    multiply_rows<Cells>(data(weight) + tile.column * weight.stride, weight.stride, tile.columns,
                         hidden_, token_panels_.data() + tile.token * cells(hidden_), tile.tokens,
                         tile.values[0]);
  }

  // Merges a group's tiles into its running moments. Taking them one by one, in order, makes the
  // result independent of the slabs' width.
  void fold(const float* parts, int64_t tiles, int64_t group, float* moments) const {
    const int64_t first = group * kGroup, end = smaller(first + kGroup, tokens_);
    for (int64_t token = first; token < end; token += kLanes) {
      const auto read_moments = [&](const float* from, int64_t stride) {
        const auto row = [&](int index) { return load(from + index * stride, end - token); };
        return VecMoments{row(kMax), row(kSum), row(kWeighted), row(kSquares), row(kTotal)};
      };
      VecMoments running = read_moments(moments + token, tokens_);
      Vec target = load(moments + kTarget * tokens_ + token, end - token);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const float* part = parts + (tile * groups_ + group) * kPartCells + (token - first);
        running.merge(read_moments(part, kGroup));
        target += load(part + kTarget * kGroup);
      }
      const Vec rows[] = {target,           running.max,     running.sum,
                          running.weighted, running.squares, running.total};
      for (int index = 0; index < kMomentRows; ++index) {
        store(moments + index * tokens_ + token, rows[index], end - token);
      }
    }
  }

  const Rows rows_;
  const int64_t tokens_, hidden_, groups_, gradient_stride_;
  const int threads_;
  int64_t columns_ = 0;  // of the slab whose gradient is held
  Buffer token_panels_, hidden_panels_, weight_panels_, gradient_rows_, gradient_panels_, parts_;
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
