// The products of product.cuh for every type, on any GPU from Ampere on.
//
// A block of 8 warps takes a tile of 256 x 128 (64 wide in float64), 32 rows a warp, through a ring of three stages
// that are 64 bytes deep.
#pragma once

#include "cuda/ampere.cuh"
#include "product.cuh"

namespace seqtrain::rnnt {
namespace {

using namespace ampere;

constexpr int kProductThreads = 256;
constexpr int kStages = 3;
constexpr int kHeight = 256;
constexpr int kWidth = sizeof(Scalar) == 8 ? 64 : 128;
constexpr int kSliceDepth = 32 / sizeof(Scalar);  // of one instruction
constexpr int kDepth = 2 * kSliceDepth;
constexpr int kBands = 2;  // of 16 rows, in a warp

// kExtent rows or columns of the result by kDepth steps of the sum, laid out as in global memory. The padding
// keeps fragment loads free of bank conflicts.
template <int kExtent, bool kOverCells>
struct alignas(16) Panel {
  static constexpr int kRows = kOverCells ? kDepth : kExtent, kColumns = kOverCells ? kExtent : kDepth;
  Scalar values[kRows][kColumns + (kOverCells ? 8 : kVector)];

  __device__ __forceinline__ const Scalar& operator()(int index, int k) const {
    return kOverCells ? values[k][index] : values[index][k];
  }

  __device__ __forceinline__ void fetch(Matrix source, int first_index, int step) {
    constexpr int kAcross = kColumns / kVector;
#pragma unroll
    for (int round = 0; round < kRows * kAcross / kProductThreads; ++round) {
      const int vector = round * kProductThreads + threadIdx.x, row = vector / kAcross,
                column = vector % kAcross * kVector;
      const int source_row = row + (kOverCells ? step * kDepth : first_index);
      const int source_column = column + (kOverCells ? first_index : step * kDepth);
      const bool exists = source_row < source.rows && source_column < source.columns;
      copy_vector(&values[row][column],
                  source.data + (exists ? int64_t(source_row) * source.columns + source_column : 0), exists);
    }
  }

  // The 16 x 16 block at (index, k) as four 8 x 8 matrices: both halves along `index`, then the same at k + 8.
  __device__ __forceinline__ void load_block(uint32_t (&words)[4], int index, int k) const {
    const int lane = threadIdx.x % kWarp, within = lane % 8;
    const int first = index + lane / 8 % 2 * 8, depth = k + lane / 16 * 8;
    load_matrices<kOverCells>(words, kOverCells ? &(*this)(first, depth + within) : &(*this)(first + within, depth));
  }
};

template <bool kOverCells>
struct Stage {
  Panel<kHeight, kOverCells> a;
  Panel<kWidth, kOverCells> b;
};

struct WarpSums {
  Real products[kBands][kWidth / 2] = {};
  Real columns[kBands][4] = {};
};

template <bool kOverCells, typename Sums>
__device__ __forceinline__ void multiply_halves(const Stage<kOverCells>& stage, int row, int k, Sums& sums) {
  uint32_t a[kBands][4], b[4];
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    stage.a.load_block(a[band], row + 16 * band, k);
    const auto ones = Pack<Scalar, 2>::from([](int) { return Real(1); }).words[0];
    if constexpr (kOverCells) multiply(sums.columns[band], a[band], ones, ones);
  }
#pragma unroll
  for (int column = 0; column < kWidth; column += 16) {
    stage.b.load_block(b, column, k);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      multiply(&sums.products[band][column / 2], a[band], b[0], b[2]);
      multiply(&sums.products[band][column / 2 + 4], a[band], b[1], b[3]);
    }
  }
}

template <bool kOverCells, bool kTf32, typename Sums>
__device__ __forceinline__ void multiply_floats(const Stage<kOverCells>& stage, int row, int k, Sums& sums) {
  const int g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4;
  uint32_t high[kBands][4], low[kBands][4];
#pragma unroll
  for (int i = 0; i < kBands * 4; ++i) {
    const SplitFloat a(stage.a(row + i / 4 * 16 + i % 2 * 8 + g, k + i / 2 % 2 * 4 + q));
    high[i / 4][i % 4] = a.high;
    low[i / 4][i % 4] = a.low;
  }
  const auto accumulate = [&](auto* total, int band, SplitFloat b0, SplitFloat b1) {
    multiply_split(total, high[band], low[band], b0, b1, kTf32);
  };
#pragma unroll
  for (int band = 0; kOverCells && band < kBands; ++band)
    accumulate(sums.columns[band], band, SplitFloat(1), SplitFloat(1));
#pragma unroll
  for (int column = 0; column < kWidth; column += 8) {
    const SplitFloat b0(stage.b(column + g, k + q)), b1(stage.b(column + g, k + 4 + q));
#pragma unroll
    for (int band = 0; band < kBands; ++band) accumulate(&sums.products[band][column / 2], band, b0, b1);
  }
}

template <bool kOverCells, typename Sums>
__device__ __forceinline__ void multiply_doubles(const Stage<kOverCells>& stage, int row, int k, Sums& sums) {
  const int g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < kBands * 2; ++i) {
    const double a = stage.a(row + 8 * i + g, k + q);
    if constexpr (kOverCells) multiply(&sums.columns[i / 2][i % 2 * 2], a, 1.0);
#pragma unroll
    for (int column = 0; column < kWidth; column += 8) {
      multiply(&sums.products[i / 2][column / 2 + i % 2 * 2], a, stage.b(column + g, k + q));
    }
  }
}

template <typename Epilogue, bool kTf32>
__global__ void __launch_bounds__(kProductThreads, 1)
    product_kernel(Matrix a, Matrix b, Tiling full_tiling, Chunk chunk, const __grid_constant__ Epilogue epilogue) {
  constexpr bool kOverCells = Epilogue::kOverCells;
  extern __shared__ __align__(16) char stage_memory[];
  auto* stages = reinterpret_cast<Stage<kOverCells>*>(stage_memory);
  await_previous_kernel();
  const Tiling tiling = full_tiling.for_rows(kOverCells, chunk.rows());
  const int warp_row = threadIdx.x / kWarp * kBands * 16;

  for (int index = blockIdx.x; index < tiling.tiles(); index += gridDim.x) {
    const Tile tile = tiling[index];
    const auto fetch = [&](int step) {
      if (step < tile.end) {
        stages[step % kStages].a.fetch(a, tile.row, step);
        stages[step % kStages].b.fetch(b, tile.column, step);
      }
      commit_copies();
    };
    for (int ahead = 0; ahead < kStages - 1; ++ahead) fetch(tile.begin + ahead);
    WarpSums sums;
    for (int step = tile.begin; step < tile.end; ++step) {
      await_copies<kStages - 2>();
      __syncthreads();
      fetch(step + kStages - 1);
      const auto& stage = stages[step % kStages];
#pragma unroll
      for (int k = 0; k < kDepth; k += kSliceDepth) {
        if constexpr (kHalfPrecision) {
          multiply_halves(stage, warp_row, k, sums);
        } else if constexpr (kDType == DType::float32) {
          multiply_floats<kOverCells, kTf32>(stage, warp_row, k, sums);
        } else {
          multiply_doubles(stage, warp_row, k, sums);
        }
      }
    }
    __syncthreads();
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int row = tile.row + warp_row + 16 * band + threadIdx.x % kWarp / 4;
      epilogue.template finish<kWidth>(epilogue.prepare(row), tile, row, sums.products[band], sums.columns[band]);
    }
  }
}

template <typename Epilogue>
class Product {
 public:
  const Tiling tiling;

  Product(Matrix a, Matrix b, bool allow_tf32)
      : tiling(Epilogue::kOverCells, a, b, kHeight, kWidth, kDepth, multiprocessors()),
        a_(a),
        b_(b),
        tf32_(allow_tf32) {}

  void run(Context& context, Chunk chunk, const Epilogue& epilogue) const {
    const auto kernel = tf32_ ? product_kernel<Epilogue, kDType == DType::float32> : product_kernel<Epilogue, false>;
    const Grid grid{lesser(tiling.tiles(), multiprocessors()), kProductThreads,
                    kStages * sizeof(Stage<Epilogue::kOverCells>)};
    launch(context, kernel, grid, a_, b_, tiling, chunk, epilogue);
  }

 private:
  Matrix a_, b_;
  bool tf32_;
};

}  // namespace
}  // namespace seqtrain::rnnt
