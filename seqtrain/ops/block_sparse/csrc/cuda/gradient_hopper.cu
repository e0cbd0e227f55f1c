// dW = dy^T x (see kernels.h) for 16-bit types on Hopper.
//
// A thread block computes a GradientTile as one dense product over the tokens: the copy engine gathers the tile's
// strips of x side by side, and only stored blocks are written. Blocks walk the tokens in step, so they find them in
// L2. The tiles left over after the last full wave are each shared among several blocks, whose sums a second kernel
// adds in a fixed order.
#include "common.cuh"

#if SEQTRAIN_USES_WGMMA
#include "cuda/hopper.cuh"

namespace seqtrain::block_sparse {
namespace {

using namespace hopper;

constexpr int kBandRows = 64, kConsumers = kTileRows / kBandRows, kConsumerThreads = kConsumers * kWarpgroup;
constexpr int kStepTokens = kSwizzleColumns;
constexpr int kBandBytes = kBandRows * kStepTokens * sizeof(Scalar),
              kStripBytes = kStripWidth * kStepTokens * sizeof(Scalar);
constexpr int kStages = 4;
constexpr int kSumsPerStrip = kStripWidth / 2;
constexpr int kStepsToShare = 12;  // what starting a block and handing on its sums cost, in steps

using StripSums = Pack<float, kSumsPerStrip>;

struct Sources {
  CUtensorMap x[kMostPairs], dy[kMostPairs];
  int ends[kMostPairs];  // of each pair's steps, counted through all pairs
  int steps;
  int box_width;  // in features of x: one strip, or two where blocks make them neighbours
};

struct Sharing {
  int whole_tiles, shared_tiles, shares;
  StripSums* partials;  // (shares, shared_tiles, kStrips, kConsumerThreads)

  __device__ __forceinline__ StripSums& partial(int share, int tile, int strip) const {
    return partials[((share * shared_tiles + tile - whole_tiles) * kStrips + strip) * kConsumerThreads + threadIdx.x];
  }
};

struct Ring {
  struct {
    char dy[kConsumers][kBandBytes], x[kStrips][kStripBytes];
  } stages[kStages];
  Barrier full[kStages], empty[kStages];
};

// Where a warp's 16 rows of a tile belong. Each lane looks up the block of one half of one strip, ahead of its use.
class TileWriter {
 public:
  __device__ __forceinline__ TileWriter(const WeightGradient& job, const GradientTile& tile)
      : job_(job), row_(tile.row + threadIdx.x / kWarp * 16) {
    const Layout& layout = job.layout;
    const int strip = tile.strips[threadIdx.x / 2 % kStrips];
    column_ = strip == kAbsent ? kAbsent : strip + int(threadIdx.x) % 2 * 16;
    const bool inside = strip != kAbsent && row_ / layout.size < layout.rows && column_ / layout.size < layout.columns;
    block_ = inside ? layout.block_at(row_ / layout.size, column_ / layout.size) : kAbsent;
    gate_ = block_ == kAbsent ? 0 : BlockWriter::gate_of(job, block_);
  }

  __device__ __forceinline__ bool has(int strip) const { return __shfl_sync(kAllLanes, column_, 2 * strip) != kAbsent; }

  // A thread's sums of a strip are two rows, 8 apart, of two columns in every 8.
  __device__ __forceinline__ void write(int strip, const float* sums) const {
    const int within = job_.layout.size - 1, row = (row_ & within) + threadIdx.x % kWarp / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto of_half = [&](auto value) { return __shfl_sync(kAllLanes, value, 2 * strip + half); };
      const int block = of_half(block_), column = (of_half(column_) & within) + threadIdx.x % 4 * 2;
      const BlockWriter writer(job_, block, of_half(gate_));
      if (block == kAbsent) continue;
#pragma unroll
      for (int i = 0; i < 8; ++i) writer(row + i / 2 % 2 * 8, column + i / 4 * 8 + i % 2, sums[8 * half + i]);
    }
  }

 private:
  const WeightGradient& job_;
  int row_, column_, block_;
  Real gate_;
};

template <bool kXFirst, bool kDyFirst>
__device__ __forceinline__ void feed(Ring& ring, const Sources& sources, const GradientTile tile, int begin, int end) {
  int bytes = kConsumers * kBandBytes, pair = 0;
#pragma unroll
  for (const int strip : tile.strips) bytes += strip == kAbsent ? 0 : kStripBytes;
  for (int step = begin; step < end; ++step) {
    while (step >= sources.ends[pair]) ++pair;
    const int token = (step - (pair ? sources.ends[pair - 1] : 0)) * kStepTokens, stage = (step - begin) % kStages;
    Barrier& full = ring.full[stage];
    const auto copy = [&](const char* destination, const CUtensorMap& map, int feature, bool first) {
      copy_box(shared_address(destination), map, first ? feature : token, first ? token : feature, full);
    };
    ring.empty[stage].wait((step - begin) / kStages % 2 ^ 1);
    full.arrive_expecting(bytes);
#pragma unroll
    for (int band = 0; band < kConsumers; ++band)
      copy(ring.stages[stage].dy[band], sources.dy[pair], tile.row + band * kBandRows, kDyFirst);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if (tile.strips[strip] != kAbsent && (strip % 2 == 0 || sources.box_width == kStripWidth))
        copy(ring.stages[stage].x[strip], sources.x[pair], tile.strips[strip], kXFirst);
    }
  }
}

template <bool kXFirst, bool kDyFirst>
__global__ void __launch_bounds__(kConsumerThreads + kWarp, 1)
    gradient_kernel(const __grid_constant__ Sources sources, const __grid_constant__ WeightGradient job,
                    Sharing sharing) {
  extern __shared__ __align__(1024) char ring_memory[];
  auto& ring = *reinterpret_cast<Ring*>(ring_memory);
  if (threadIdx.x < kStages) {
    ring.full[threadIdx.x].initialise(1);
    ring.empty[threadIdx.x].initialise(kConsumerThreads / kWarp);
  }
  fence_async_proxy();
  __syncthreads();
  await_previous_kernel();

  const int past_whole = int(blockIdx.x) - sharing.whole_tiles;
  const bool shared = past_whole >= 0;
  const int index = shared ? sharing.whole_tiles + past_whole % sharing.shared_tiles : blockIdx.x;
  const int share = shared ? past_whole / sharing.shared_tiles : 0, shares = shared ? sharing.shares : 1;
  const int begin = int64_t(sources.steps) * share / shares, end = int64_t(sources.steps) * (share + 1) / shares;
  const GradientTile& tile = job.tiles[index];
  const int band = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (band == kConsumers) {
    if (threadIdx.x == kConsumerThreads) feed<kXFirst, kDyFirst>(ring, sources, tile, begin, end);
    return;
  }

  const TileWriter writer(job, tile);
  // An absent strip's room holds whatever was there, which reaches only sums that are not written.
  float sums[kStrips * kSumsPerStrip];
  const int x_columns = kXFirst ? kStepTokens : sources.box_width;
  const int x_slice = kXFirst ? 2 : 2 * x_columns, dy_slice = kDyFirst ? 2 : 2 * kBandRows;  // in 16 bytes
#pragma unroll 1
  for (int step = 0; step < end - begin; ++step) {
    const auto& stage = ring.stages[step % kStages];
    const uint64_t dy = operand_descriptor(shared_address(stage.dy[band]), kBandBytes);
    const uint64_t x = operand_descriptor(shared_address(stage.x), x_columns * kStepTokens * sizeof(Scalar), x_columns);
    ring.full[step % kStages].wait(step / kStages % 2);
    begin_products();
#pragma unroll
    for (int slice = 0; slice < kStepTokens / 16; ++slice)
      hopper::multiply<kStrips * kStripWidth, !kDyFirst, !kXFirst>(sums, dy + slice * dy_slice, x + slice * x_slice,
                                                                   step + slice > 0);
    commit_products();
    await_products<1>();
    if (step > 0 && threadIdx.x % kWarp == 0) ring.empty[(step - 1) % kStages].arrive_expecting(0);
  }
  await_products<0>();
  pin(sums);
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    if (!writer.has(strip)) break;
    const float* own = sums + strip * kSumsPerStrip;
    if (shared) {
      sharing.partial(share, index, strip) = StripSums::from([&](int i) { return own[i]; });
    } else {
      writer.write(strip, own);
    }
  }
}

__global__ void __launch_bounds__(kConsumerThreads)
    add_shares_kernel(const __grid_constant__ WeightGradient job, Sharing sharing) {
  await_previous_kernel();
  const int index = sharing.whole_tiles + blockIdx.x / kStrips, strip = blockIdx.x % kStrips;
  const TileWriter writer(job, job.tiles[index]);
  if (!writer.has(strip)) return;
  float sums[kSumsPerStrip] = {};
#pragma unroll 4
  for (int share = 0; share < sharing.shares; ++share) {
    const StripSums partial = sharing.partial(share, index, strip);
#pragma unroll
    for (int i = 0; i < kSumsPerStrip; ++i) sums[i] += partial[i];
  }
  writer.write(strip, sums);
}

Sharing share_out(Context& context, int tiles, int steps) {
  const int wave = multiprocessors(), left_over = tiles % wave;
  const auto cost = [&](int shares) {
    return int64_t(ceil_div(left_over * shares, wave)) * (ceil_div(steps, shares) + (shares > 1) * kStepsToShare) +
           shares / 8;
  };
  int best = 1;
  for (int shares = 2; shares <= lesser(steps, wave); ++shares) best = cost(shares) < cost(best) ? shares : best;
  if (best == 1) return {tiles, 0, 0, nullptr};
  return {tiles - left_over, left_over, best,
          context.scratch<StripSums>(best * left_over * kStrips * kConsumerThreads)};
}

CUtensorMap boxes_of(const Features& matrix, int features) {
  return matrix.first ? tensor_map(matrix.data, matrix.width, matrix.tokens, matrix.stride, features)
                      : tensor_map(matrix.data, matrix.tokens, matrix.width, matrix.stride, kStepTokens, features);
}

}  // namespace

void differentiate_weight_on_hopper(Context& context, const WeightGradient& job, std::span<const Pair> pairs) {
  Sources sources{};
  sources.box_width = job.layout.size > kStripWidth ? 2 * kStripWidth : kStripWidth;
  for (size_t i = 0; i < pairs.size(); ++i) {
    sources.x[i] = boxes_of(pairs[i].x, sources.box_width);
    sources.dy[i] = boxes_of(pairs[i].dy, kBandRows);
    sources.ends[i] = sources.steps += ceil_div(pairs[i].x.tokens, kStepTokens);
  }
  const Sharing sharing = share_out(context, job.tile_count, sources.steps);
  const Grid grid{sharing.whole_tiles + sharing.shared_tiles * sharing.shares, kConsumerThreads + kWarp, sizeof(Ring)};
  with_constant(pairs[0].x.first, [&](auto x_first) {
    constexpr bool kXFirst = decltype(x_first)::value;
    launch(context, pairs[0].dy.first ? gradient_kernel<kXFirst, true> : gradient_kernel<kXFirst, false>, grid, sources,
           job, sharing);
  });
  launch(context, add_shares_kernel, {sharing.shared_tiles * kStrips, kConsumerThreads}, job, sharing);
}

}  // namespace seqtrain::block_sparse
#endif
