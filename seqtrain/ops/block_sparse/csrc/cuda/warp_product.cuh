// One warp's C += A B^T, with operands read straight from global memory, whichever of their dimensions is contiguous.
//
// The tensor cores do not care which row or which step of the sum a register stands for, as long as both operands
// agree. So lane 4g + q takes the g-th eighth of an operand's rows and the q-th quarter of its depth: a rectangle,
// which it can load in vectors either way round.
#pragma once

#include "cuda/ampere.cuh"

namespace seqtrain::block_sparse {

// Rows by depth. Whatever lies past either bound reads as zero, and the contiguous dimension's is a multiple of 8.
struct Operand {
  const Scalar* data;
  int64_t stride;
  bool along_depth;  // whether that is the contiguous dimension
  int rows, depth;

  __device__ __forceinline__ Operand from(int row, int k) const {
    return {data + (along_depth ? row * stride + k : k * stride + row), stride, along_depth, rows - row, depth - k};
  }
};

template <int kRows, int kDepth>
struct Fragment {
  static constexpr int kOwnRows = kRows / 8, kOwnDepth = kDepth / 4;
  using Row = Pack<Scalar, kOwnDepth>;
  Row rows[kOwnRows];

  __device__ __forceinline__ explicit Fragment(const Operand& whole) {
    const Operand own = whole.from(threadIdx.x % kWarp / 4 * kOwnRows, threadIdx.x % 4 * kOwnDepth);
    if (own.along_depth) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i)
        rows[i] = i < own.rows && own.depth > 0 ? Row::load(own.data + i * own.stride) : Row{};
      return;
    }
    using Column = Pack<Scalar, kOwnRows>;
    Column columns[kOwnDepth];
#pragma unroll
    for (int k = 0; k < kOwnDepth; ++k)
      columns[k] = k < own.depth && own.rows > 0 ? Column::load(own.data + k * own.stride) : Column{};
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int w = 0; w < int(sizeof(Row) / sizeof(typename Row::Word)); ++w) {
        if constexpr (kHalfPrecision) {
          rows[i].words[w] =
              __byte_perm(columns[2 * w].words[i / 2], columns[2 * w + 1].words[i / 2], i % 2 ? 0x7632 : 0x5410);
        } else {
          rows[i].words[w] = columns[w].words[i];
        }
      }
    }
  }

  __device__ __forceinline__ void scale(Real factor) {
#pragma unroll
    for (Row& row : rows) row = Row::from([&](int k) { return factor * row[k]; });
  }
};

template <int kRows, int kColumns>
class WarpSums {
 public:
  // A lane holds this many consecutive rows and columns of C.
  static constexpr int kOwnRows = kRows / 8, kOwnColumns = kColumns / 4;

  __device__ __forceinline__ static int first_row() { return threadIdx.x % kWarp / 4 * kOwnRows; }
  __device__ __forceinline__ static int first_column() { return threadIdx.x % 4 * kOwnColumns; }

  __device__ __forceinline__ Real operator()(int row, int column) const {
    return sums_[row / 2][column % kTiles][row % 2 * 2 + column / kTiles];
  }

  template <int kDepth>
  __device__ __forceinline__ void add(const Fragment<kRows, kDepth>& a, const Fragment<kColumns, kDepth>& b,
                                      bool tf32) {
    if (std::is_same_v<Scalar, float> && tf32) return add<true>(a.rows, b.rows);
    add<false>(a.rows, b.rows);
  }

  // Adds the sums of the thread block's other warps to the first's, in order.
  __device__ __forceinline__ void gather_in_first_warp() {
    __shared__ Real handed[kOwnRows * kOwnColumns][kWarp];
    const int warp = threadIdx.x / kWarp;
    const auto for_each = [&](auto body) {
#pragma unroll
      for (int i = 0; i < kOwnRows * kOwnColumns; ++i)
        body(sums_[i / 4 / kTiles][i / 4 % kTiles][i % 4], handed[i][threadIdx.x % kWarp]);
    };
#pragma unroll 1
    for (int giver = 1; giver < blockDim.x / kWarp; ++giver) {
      if (warp == giver) for_each([](Real sum, Real& place) { place = sum; });
      __syncthreads();
      if (warp == 0) for_each([](Real& sum, Real other) { sum += other; });
      __syncthreads();
    }
  }

 private:
  static constexpr int kTiles = kColumns / 8;

  template <bool kTf32, typename Row>
  __device__ __forceinline__ void add(const Row (&a)[kOwnRows], const Row (&b)[kTiles]) {
    using Word = typename Row::Word;
#pragma unroll
    for (int w = 0; w < int(sizeof(Row) / sizeof(Word)); w += 2) {
#pragma unroll
      for (int m = 0; m < kOwnRows; m += 2) {
        const Word band[4] = {a[m].words[w], a[m + 1].words[w], a[m].words[w + 1], a[m + 1].words[w + 1]};
#pragma unroll
        for (int n = 0; n < kTiles; ++n)
          ampere::multiply_words<kTf32>(sums_[m / 2][n], band, b[n].words[w], b[n].words[w + 1]);
      }
    }
  }

  Real sums_[kOwnRows / 2][kTiles][4] = {};
};

}  // namespace seqtrain::block_sparse
