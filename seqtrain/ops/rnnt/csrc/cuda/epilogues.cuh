// What becomes of each of the joint's four matrix products, straight from the accumulators (see product.cuh).
//
// In a product per cell, the rows of `b` are stored shuffled within each 32, so that a lane's scattered columns are
// runs of 8 real ones, which it can load and store as vectors.
#pragma once

#include "hidden.cuh"
#include "product.cuh"

namespace seqtrain::rnnt {
namespace {

constexpr int kRun = 8;
constexpr int kShuffled = 4 * kRun;

// Which real column the tensor cores' column holds. The mapping is its own inverse.
__device__ __forceinline__ int shuffled(int column) { return column & ~30 | (column & 6) << 2 | (column & 24) >> 2; }

__device__ __forceinline__ int first_column(const Tile& tile, int run) {
  return tile.column + run * kShuffled + threadIdx.x % 4 * kRun;
}

// Where element i of a run is among the sums of the lane's row r.
__device__ __forceinline__ constexpr int slot(int run, int r, int i) { return 16 * run + i / 2 * 4 + 2 * r + i % 2; }

// The logits' softmax over one tile, and the few products that the lattice needs singly.
struct SoftmaxParts {
  static constexpr bool kOverCells = false;
  static constexpr bool kHeavy = true;
  enum Pick { kBlank, kLabel, kDuration };

  int tokens, durations, blank, capacity;
  const Row* rows;
  Real keep_scale;
  const Real* token_bias;  // -inf past the last token
  ExpSum<Real>* parts;     // (column tiles, capacity)
  Real* picks;             // (kDuration + durations, capacity); the label's logit, and the others' bare products

  struct State {
    int labels[2];
  };
  __device__ __forceinline__ State prepare(int row) const { return {{rows[row].label, rows[row + 8].label}}; }

  template <int kWidth>
  __device__ __forceinline__ void finish(State state, const Tile& tile, int row, Real (&sums)[kWidth / 2],
                                         Real (&)[4]) const {
    constexpr int kRuns = kWidth / kShuffled;
    pick_columns<kWidth>(tile, sums, blank, 1, picks + kBlank * capacity + row);
    pick_columns<kWidth>(tile, sums, tokens, durations, picks + kDuration * capacity + row);

    Real peaks[2] = {-kInfinity, -kInfinity};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto bias = Pack<Real, kRun>::load(token_bias + first_column(tile, run));
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) {
        Real& sum = sums[slot(run, i % 2, i / 2)];
        sum = fma(sum, keep_scale, bias[i / 2]);
        peaks[i % 2] = fmax(peaks[i % 2], sum);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      ExpSum<Real> part{max_across(peaks[r], 4)};
      // Placed here, the selections fill issue slots that the exponentials leave free.
      pick<kWidth>(tile, sums, r, state.labels[r], picks + kLabel * capacity + row + 8 * r);
      const Real offset = -kLog2OfE * part.shift();
      Real chains[2] = {};
#pragma unroll
      for (int i = 0; i < kRuns * kRun; ++i)
        chains[i % 2] += power_of_two(fma(sums[slot(i / kRun, r, i % kRun)], kLog2OfE, offset));
      part.sum = sum_across(chains[0] + chains[1], 4);
      if (threadIdx.x % 4 == 0) parts[int64_t(tile.column_index) * capacity + row + 8 * r] = part;
    }
  }

 private:
  // Columns that are the same for every row; most tiles hold none of them.
  template <int kWidth>
  __device__ __forceinline__ void pick_columns(const Tile& tile, const Real (&sums)[kWidth / 2], int first, int count,
                                               Real* destination) const {
    const auto overlaps = [&](int begin, int size) {
      return count > 0 && first < begin + size && begin < first + count;
    };
    if (!overlaps(tile.column, kWidth)) return;
#pragma unroll
    for (int run = 0; run < kWidth / kShuffled; ++run) {
      if (!overlaps(tile.column + run * kShuffled, kShuffled)) continue;
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) {
        const int k = first_column(tile, run) + i / 2 - first;
        if (unsigned(k) < count) destination[k * capacity + i % 2 * 8] = sums[slot(run, i % 2, i / 2)];
      }
    }
  }

  // Registers cannot be indexed at run time, so this selects the run first and then the element.
  template <int kWidth>
  __device__ __forceinline__ static void pick(const Tile& tile, const Real (&sums)[kWidth / 2], int r, int column,
                                              Real* destination) {
    const unsigned offset = column - first_column(tile, 0), wanted_run = offset / kShuffled,
                   wanted = offset % kShuffled;
    Real result = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      Real candidate = sums[slot(0, r, i)];
#pragma unroll
      for (int run = 1; run < kWidth / kShuffled; ++run)
        candidate = select(wanted_run == run, sums[slot(run, r, i)], candidate);
      result = select(wanted == i, candidate, result);
    }
    if (offset < kWidth && wanted < kRun) *destination = result;
  }
};

// Recomputed logits to their gradient.
struct LogitGradient {
  static constexpr bool kOverCells = false;
  static constexpr bool kHeavy = true;

  Batch batch;
  Upstream upstream;
  const Row* rows;
  Real keep_scale;
  const Real* token_bias;
  Scalar* d_logits;
  int stride;

  // Each of a row's four lanes also writes one of the four values that its two rows are given outright.
  struct State {
    Real offsets[2], scales[2], given;
    int given_column;
  };
  __device__ __forceinline__ State prepare(int row) const {
    const Row& own = rows[row + threadIdx.x % 4 / 2 * 8];
    const bool label = threadIdx.x % 2;
    return {{rows[row].offset, rows[row + 8].offset},
            {rows[row].scale, rows[row + 8].scale},
            *(label ? &own.d_label : &own.d_blank),
            label ? own.label : batch.blank};
  }

  template <int kWidth>
  __device__ __forceinline__ void finish(const State& state, const Tile& tile, int row, Real (&sums)[kWidth / 2],
                                         Real (&)[4]) const {
#pragma unroll
    for (int run = 0; run < kWidth / kShuffled; ++run) {
      const int column = first_column(tile, run);
      const auto bias = Pack<Real, kRun>::load(token_bias + column);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto values = Pack<Scalar, kRun>::from([&](int i) {
          const Real logit = fma(sums[slot(run, r, i)], keep_scale, bias[i]);
          // A NaN that fmin drops still reaches every gradient through the given columns.
          return state.scales[r] * fmin(power_of_two(fma(logit, kLog2OfE, state.offsets[r])), upstream.clamp);
        });
        if (column < stride) values.store(d_logits + int64_t(row + 8 * r) * stride + column);
      }
    }

    __syncwarp();
    const int own_index = row + threadIdx.x % 4 / 2 * 8;
    Scalar* own_row = d_logits + int64_t(own_index) * stride;
    const auto in_tile = [&](int column) { return unsigned(column - tile.column) < kWidth; };
    if (in_tile(state.given_column)) own_row[state.given_column] = Scalar(state.given);
    if (batch.durations == 0 || !(in_tile(batch.tokens) || in_tile(batch.columns() - 1))) return;
    const Row own = rows[own_index];
    const Real* record = upstream.record(batch, batch.cell(own.item, own.t, own.u));
    for (int k = threadIdx.x % 2; own.item >= 0 && k < batch.durations; k += 2) {
      if (!in_tile(batch.tokens + k)) continue;
      own_row[batch.tokens + k] = Scalar(own.scale * upstream.bounded(record[CellGradient::kDuration + k]));
    }
  }
};

struct HiddenGradient {
  static constexpr bool kOverCells = false;
  static constexpr bool kHeavy = false;

  Scalar* d_hidden;
  int hidden;
  Real scale;

  __device__ __forceinline__ int prepare(int) const { return 0; }

  template <int kWidth>
  __device__ __forceinline__ void finish(int, const Tile& tile, int row, Real (&sums)[kWidth / 2], Real (&)[4]) const {
#pragma unroll
    for (int i = 0; i < 2 * kWidth / kShuffled; ++i) {
      const int run = i / 2, r = i % 2, column = first_column(tile, run);
      const auto values = Pack<Scalar, kRun>::from([&](int j) { return scale * sums[slot(run, r, j)]; });
      if (column < hidden) values.store(d_hidden + int64_t(row + 8 * r) * hidden + column);
    }
  }
};

// Adds into a buffer for each split. An address has one writer per launch, so the sums are repeatable.
struct ParameterGradient {
  static constexpr bool kOverCells = true;
  static constexpr bool kHeavy = false;

  Real* d_weight;  // (splits, columns, hidden)
  Real* d_bias;    // (splits, columns)
  int columns, hidden;

  __device__ __forceinline__ int prepare(int) const { return 0; }

  template <int kWidth>
  __device__ __forceinline__ void finish(int, const Tile& tile, int row, Real (&sums)[kWidth / 2],
                                         Real (&column_sums)[4]) const {
    const int first = tile.column + threadIdx.x % 4 * 2;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (row + 8 * r >= columns) break;
      const int64_t output_row = int64_t(tile.split) * columns + row + 8 * r;
      if (first == 0) atomicAdd(d_bias + output_row, column_sums[2 * r]);
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) {
        if (first + 8 * j < hidden)
          add_in_memory<2>(d_weight + output_row * hidden + first + 8 * j, &sums[4 * j + 2 * r]);
      }
    }
  }
};

}  // namespace
}  // namespace seqtrain::rnnt
