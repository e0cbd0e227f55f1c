// The products of product.cuh for 16-bit types on Hopper.
//
// Blocks are persistent and work in pairs, one above the other in a tile. In each, one thread feeds a ring of stages
// through the copy engine: its own rows of `a`, and half of `b`, which it multicasts to both. Two warpgroups multiply.
// They share each tile, which loads the least; or, with a heavy epilogue, they take turns at whole tiles, so that one's
// epilogue runs during the other's products.
#pragma once

#include "cuda/hopper.cuh"
#include "product.cuh"

namespace seqtrain::rnnt {
namespace {

using namespace hopper;

constexpr int kPair = 2;
constexpr int kConsumers = 2;
constexpr int kBandRows = 64;  // of one instruction
constexpr int kDepth = kSwizzleColumns;
constexpr int kRowBytes = 128;
constexpr int kBoxBytes = 64 * kRowBytes;

template <typename Epilogue>
struct Plan {
  static constexpr bool kTurns = Epilogue::kHeavy;
  static constexpr int kBands = kTurns ? 2 : 1;  // of a warpgroup
  static constexpr int kSharers = kTurns ? 1 : kConsumers;
  static constexpr int kBlockRows = kSharers * kBands * kBandRows;
  static constexpr int kMaxWidth = kTurns ? 128 : kWidestTile;
};

template <int kTileWidth, typename Epilogue>
struct Ring : Plan<Epilogue> {
  static constexpr bool kOverCells = Epilogue::kOverCells;
  static constexpr int kWidth = kTileWidth;
  static constexpr int kBytesOfA = Plan<Epilogue>::kBlockRows * kRowBytes, kStageBytes = kBytesOfA + kWidth * kRowBytes;
  static constexpr int kStages = 224 * 1024 / kStageBytes;

  char stages[kStages][kStageBytes];
  Pack<Scalar, 2> ones[16 * kRowBytes / 4];  // multiplying by these sums a's columns
  Barrier full[kStages], empty[kStages];

  struct Cursor {
    int stage = 0, lap = 0;
    __device__ __forceinline__ void advance() {
      if (++stage == kStages) stage = 0, lap ^= 1;
    }
    __device__ __forceinline__ void skip(int steps) {
      lap ^= (stage + steps) / kStages & 1;
      stage = (stage + steps) % kStages;
    }
  };
};

template <typename Ring>
__device__ __forceinline__ void feed_tile(Ring& ring, typename Ring::Cursor& cursor, const CUtensorMap& a,
                                          const CUtensorMap& b, const Tile& tile, int rank) {
  const int row = tile.row + rank * Ring::kBlockRows;
  for (int step = tile.begin; step < tile.end; ++step, cursor.advance()) {
    Barrier& full = ring.full[cursor.stage];
    ring.empty[cursor.stage].wait(cursor.lap ^ 1);
    full.arrive_expecting(Ring::kStageBytes);
    const uint32_t a_stage = shared_address(ring.stages[cursor.stage]), b_stage = a_stage + Ring::kBytesOfA;
    const int k = step * kDepth;
    if constexpr (Ring::kOverCells) {
      const int half = rank * kDepth / kPair;
#pragma unroll
      for (int box = 0; box < Ring::kBlockRows / 64; ++box)
        copy_box(a_stage + box * kBoxBytes, a, k, row + box * 64, full);
#pragma unroll
      for (int box = 0; box < Ring::kWidth / 64; ++box) {
        multicast_box(b_stage + box * kBoxBytes + half * kRowBytes, b, k + half, tile.column + box * 64, full, kPair);
      }
    } else {
      const int half = rank * Ring::kWidth / kPair;
      copy_box(a_stage, a, row, k, full);
      multicast_box(b_stage + half * kRowBytes, b, tile.column + half, k, full, kPair);
    }
  }
}

// Calls `issued` once the last products are under way.
template <typename Ring, typename Issued>
__device__ __forceinline__ void multiply_tile(Ring& ring, typename Ring::Cursor& cursor, const Tile& tile,
                                              int first_band, float (&sums)[Ring::kBands][Ring::kWidth / 2],
                                              float (&column_sums)[4], Issued issued) {
  constexpr int kSliceBytes = Ring::kOverCells ? 16 * kRowBytes : 16 * sizeof(Scalar);
  const int lane = threadIdx.x % kWarp;
  const uint64_t ones = operand_descriptor(shared_address(ring.ones), kBoxBytes);
  int previous = 0;
#pragma unroll 1
  for (int step = tile.begin; step < tile.end; ++step, cursor.advance()) {
    const uint32_t stage = shared_address(ring.stages[cursor.stage]);
    const uint64_t a = operand_descriptor(stage + first_band * kBoxBytes, kBoxBytes);
    const uint64_t b = operand_descriptor(stage + Ring::kBytesOfA, kBoxBytes);
    ring.full[cursor.stage].wait(cursor.lap);
    begin_products();
#pragma unroll
    for (int slice = 0; slice < kDepth / 16; ++slice) {
      const int offset = slice * kSliceBytes / 16;
      const bool add = slice > 0 || step > tile.begin;
#pragma unroll
      for (int band = 0; band < Ring::kBands; ++band) {
        multiply<Ring::kWidth, Ring::kOverCells>(sums[band], a + band * kBoxBytes / 16 + offset, b + offset, add);
      }
      if constexpr (Ring::kOverCells) multiply<8, true>(column_sums, a + offset, ones, add);
    }
    commit_products();
    await_products<1>();
    if (step > tile.begin && lane < kPair) ring.empty[previous].arrive_in(lane);
    previous = cursor.stage;
  }
  issued();
  await_products<0>();
  if (lane < kPair) ring.empty[previous].arrive_in(lane);
#pragma unroll
  for (int band = 0; band < Ring::kBands; ++band) pin(sums[band]);
  if constexpr (Ring::kOverCells) pin(column_sums);
}

template <int kWidth, typename Epilogue>
__global__ void __launch_bounds__((kConsumers + 1) * kWarpgroup, 1)
    product_kernel(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b, Tiling full_tiling,
                   Chunk chunk, const __grid_constant__ Epilogue epilogue) {
  using Stages = Ring<kWidth, Epilogue>;
  extern __shared__ __align__(1024) char ring_memory[];
  auto& ring = *reinterpret_cast<Stages*>(ring_memory);
  await_previous_kernel();
  const Tiling tiling = full_tiling.for_rows(Epilogue::kOverCells, chunk.rows());
  const int first_tile = blockIdx.x / kPair, tiles = tiling.tiles(), pairs = gridDim.x / kPair;
  if (first_tile >= tiles) return;

  if (threadIdx.x < Stages::kStages) {
    ring.full[threadIdx.x].initialise(1);
    ring.empty[threadIdx.x].initialise(kPair * Stages::kSharers * kWarpgroup / kWarp);
  }
  if constexpr (Epilogue::kOverCells) {
    for (int i = threadIdx.x; i < sizeof(ring.ones) / sizeof(ring.ones[0]); i += blockDim.x) {
      ring.ones[i] = Pack<Scalar, 2>::from([](int) { return 1.f; });
    }
  }
  fence_async_proxy();
  sync_cluster();

  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0), rank = cluster_rank();
  typename Stages::Cursor cursor;
  if (warpgroup == kConsumers) {
    give_up_registers<40>();
    if (threadIdx.x % kWarpgroup == 0) {
      for (int index = first_tile; index < tiles; index += pairs) feed_tile(ring, cursor, a, b, tiling[index], rank);
    }
    __syncwarp();
    // A block's shared memory must outlive its partner's last signals.
    sync_cluster();
  } else {
    claim_registers<232>();
    const int turn = Stages::kTurns ? warpgroup : 0, first_band = Stages::kTurns ? 0 : warpgroup;
    cursor.skip(turn * tiling.steps);
    for (int index = first_tile + turn * pairs; index < tiles; index += kConsumers / Stages::kSharers * pairs) {
      const Tile tile = tiling[index];
      if (tile.begin == tile.end) continue;
      const int row = tile.row + rank * Stages::kBlockRows + first_band * kBandRows +
                      threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4;
      decltype(epilogue.prepare(0)) states[Stages::kBands];
#pragma unroll
      for (int band = 0; band < Stages::kBands; ++band) states[band] = epilogue.prepare(row + band * kBandRows);
      float sums[Stages::kBands][kWidth / 2], column_sums[4];
      if (Stages::kTurns && index > first_tile) await_warpgroup(1 + turn);
      multiply_tile(ring, cursor, tile, first_band, sums, column_sums, [&] {
        if (Stages::kTurns && index + pairs < tiles) signal_warpgroup(2 - turn);
      });
      if (Stages::kTurns) cursor.skip(tiling.steps);
#pragma unroll
      for (int band = 0; band < Stages::kBands; ++band) {
        epilogue.template finish<kWidth>(states[band], tile, row + band * kBandRows, sums[band], column_sums);
      }
    }
    sync_cluster();
  }
}

template <typename Epilogue>
class Product : Plan<Epilogue> {
  using Plan<Epilogue>::kBlockRows, Plan<Epilogue>::kMaxWidth;
  static constexpr bool kOverCells = Epilogue::kOverCells;

 public:
  const Tiling tiling;

  Product(Matrix a, Matrix b, bool /* allow_tf32 */)
      : tiling(best_tiling(a, b)),
        a_(tensor_map(a.data, a.rows, a.columns, a.columns, kOverCells ? kDepth : kBlockRows)),
        b_(tensor_map(b.data, b.rows, b.columns, b.columns, (kOverCells ? kDepth : tiling.width) / kPair)) {}

  void run(Context& context, Chunk chunk, const Epilogue& epilogue) const { run_from<128>(context, chunk, epilogue); }

 private:
  // Wide tiles reuse more of what they load. Narrow ones waste less past the last column, and fill the GPU when a
  // chunk has few rows.
  static Tiling best_tiling(Matrix a, Matrix b) {
    const int pairs = multiprocessors() / kPair;
    const auto with_width = [&](int width) {
      return Tiling(kOverCells, a, b, kPair * kBlockRows, width, kDepth, pairs);
    };
    const auto cost = [&](const Tiling& tiling) {
      return int64_t(ceil_div(tiling.tiles(), pairs)) * ceil_div(tiling.steps, tiling.splits) * (tiling.width + 48);
    };
    Tiling best = with_width(128);
    for (int width = 192; width <= kMaxWidth; width += 64)
      best = cost(with_width(width)) < cost(best) ? with_width(width) : best;
    return best;
  }

  template <int kWidth>
  void run_from(Context& context, Chunk chunk, const Epilogue& epilogue) const {
    if constexpr (kWidth < kMaxWidth) {
      if (tiling.width > kWidth) return run_from<kWidth + 64>(context, chunk, epilogue);
    }
    const Grid grid{kPair * lesser(tiling.tiles(), multiprocessors() / kPair), (kConsumers + 1) * kWarpgroup,
                    sizeof(Ring<kWidth, Epilogue>), kPair};
    launch(context, product_kernel<kWidth, Epilogue>, grid, a_, b_, tiling, chunk, epilogue);
  }

  CUtensorMap a_, b_;
};

}  // namespace
}  // namespace seqtrain::rnnt
