// Soft attention with infinite lookback (see kernels.h): rightward scans give each position's softmax parts and
// d_alpha, and leftward ones beta and d_energy. A row takes part of a warp or a whole block, and is read once. A row
// wider than a block is first walked rightward, to note what enters each tile, and then finished leftward.
#include "row_scan.cuh"

namespace seqtrain::monotonic {
namespace {

constexpr int kShortRowThreads = 128;

// What enters a tile from the left.
struct Prefix {
  ExpSum<Real> softmax;
  Real d_alpha = 0;
};

struct TileStorage {
  RowScan<ExpSum<Real>, false>::Storage softmax;
  Rightward::Storage d_alpha;
  Leftward::Storage later, later_weighted;
  Real leaving_left[2];
};

// A thread's positions of one tile, after the rightward scans.
template <bool kAligned, bool kBackward>
struct Softmaxes {
  Real share[kSegment], rest[kSegment], gradient[kSegment], d_alpha[kSegment];
  Prefix leaving;

  __device__ __forceinline__ Softmaxes(const Attention& arrays, int64_t start, int sources, int length, int first,
                                       int width, Prefix entering, TileStorage& storage) {
    const Segment<kAligned> loaded(static_cast<const Scalar*>(arrays.energy) + start, first, sources);
    const Segment<kAligned> upstream(static_cast<const Scalar*>(kBackward ? arrays.gradient : arrays.energy) + start,
                                     first, sources);
    Real energy[kSegment];
#pragma unroll
    for (int k = 0; k < kSegment; ++k) {
      energy[k] = first + k < length ? loaded[k] : -kInfinity;
      gradient[k] = first + k < length ? upstream[k] : 0;
    }
    const RowScan<ExpSum<Real>, false> scan(ExpSum<Real>::of(energy), width, storage.softmax);
    if (width > kWarp) __syncthreads();
    ExpSum<Real> window = followed_by(entering.softmax, scan.before());
#pragma unroll
    for (int k = 0; k < kSegment; ++k) {
      const Real old_peak = window.peak;
      window.peak = fmax(old_peak, energy[k]);
      const Real own = exponential(energy[k] - window.shift()),
                 earlier = window.sum * exponential(old_peak - window.shift());
      window.sum = own + earlier;
      const Real inverse = inverse_of_sum(window.sum);
      share[k] = own * inverse;
      rest[k] = earlier * inverse;
    }
    leaving.softmax = window;
    if constexpr (kBackward) {
      const auto step = [&](int k) { return Affine{rest[k], share[k] * gradient[k]}; };
      const Rightward mean(width, storage.d_alpha, step);
      if (width > kWarp) __syncthreads();
      leaving.d_alpha = mean.run(entering.d_alpha, step,
                                 [&](int k, Real, Real value) { d_alpha[k] = first + k < length ? value : 0; });
    }
  }
};

// `prefixes` is (rows, tiles - 1). With one tile, two blocks fit a multiprocessor, and one loads while the other scans.
template <bool kAligned, bool kBackward, bool kOneTile>
__global__ void __launch_bounds__(kMaxThreads, kOneTile && sizeof(Real) == 4 ? 2 : 1)
    lookback_kernel(Shape shape, Attention arrays, int width, int tiles, Prefix* prefixes) {
  __shared__ TileStorage storage;
  if (kOneTile) tiles = 1;
  await_previous_kernel();
  // Threads past the last row repeat it, as the shuffles need them, but store nothing.
  const int64_t own_row = int64_t(blockIdx.x) * blockDim.y + threadIdx.y, row = lesser(own_row, shape.rows() - 1);
  const int64_t start = row * shape.sources;
  const int length = row_length(shape, row);
  const int offset = threadIdx.x * kSegment;
  prefixes += row * (tiles - 1);
  Real from_right = 0, weighted_from_right = 0;

#pragma unroll 1
  for (int visit = 0; visit < 2 * tiles - 1; ++visit) {
    const int tile = lesser(visit, 2 * tiles - 2 - visit), first = tile * width * kSegment + offset;
    const Segment<kAligned> loaded(static_cast<const Scalar*>(arrays.alpha) + start, first, shape.sources);
    const Softmaxes<kAligned, kBackward> own(arrays, start, shape.sources, length, first, width,
                                             tile > 0 ? prefixes[tile - 1] : Prefix{}, storage);
    if (visit < tiles - 1) {
      if (threadIdx.x == blockDim.x - 1) prefixes[tile] = own.leaving;
      __syncthreads();
      continue;
    }
    const auto alpha = [&](int k) { return first + k < length ? loaded[k] : 0; };
    const auto step = [&](int k) { return Affine{own.rest[k], own.rest[k] * alpha(k)}; };
    const auto weighted_step = [&](int k) { return Affine{own.rest[k], own.rest[k] * alpha(k) * own.d_alpha[k]}; };
    Real result[kSegment];
    const Leftward later(width, storage.later, step);
    if constexpr (kBackward) {
      const Leftward later_weighted(width, storage.later_weighted, weighted_step);
      if (width > kWarp) __syncthreads();
      from_right = later.run(from_right, step, [&](int k, Real sum, Real) { result[k] = sum; });
      weighted_from_right = later_weighted.run(weighted_from_right, weighted_step, [&](int k, Real sum, Real) {
        result[k] = energy_gradient(own.share[k], alpha(k), own.gradient[k], own.d_alpha[k], result[k], sum);
      });
    } else {
      if (width > kWarp) __syncthreads();
      from_right =
          later.run(from_right, step, [&](int k, Real sum, Real) { result[k] = own.share[k] * (sum + alpha(k)); });
    }
    if (own_row == row) {
      Segment<kAligned>::store(static_cast<Scalar*>(arrays.result) + start, first, shape.sources, result);
      if (kBackward)
        Segment<kAligned>::store(static_cast<Scalar*>(arrays.d_alpha) + start, first, shape.sources, own.d_alpha);
    }
    if (tile == 0) break;
    if (threadIdx.x == 0) storage.leaving_left[0] = from_right, storage.leaving_left[1] = weighted_from_right;
    __syncthreads();
    from_right = storage.leaving_left[0], weighted_from_right = storage.leaving_left[1];
  }
}

}  // namespace

void attend_with_lookback(Context& context, const Shape& shape, Attention attention) {
  int width = threads_for_row(shape.sources);
  while (width > 1 && width <= kWarp && width / 2 * kSegment >= shape.sources) width /= 2;
  const int threads = width <= kWarp ? kShortRowThreads : width, tiles = ceil_div(shape.sources, width * kSegment);
  Prefix* prefixes = tiles > 1 ? context.scratch<Prefix>(shape.rows() * (tiles - 1)) : nullptr;
  with_constant(shape.sources % kVector == 0, [&](auto aligned) {
    constexpr bool kAligned = decltype(aligned)::value;
    with_constant(tiles == 1, [&](auto one_tile) {
      constexpr bool kOneTile = decltype(one_tile)::value;
      launch(
          context,
          attention.gradient ? lookback_kernel<kAligned, true, kOneTile> : lookback_kernel<kAligned, false, kOneTile>,
          {ceil_div(shape.rows(), threads / width), dim3(width, threads / width)}, shape, attention, width, tiles,
          prefixes);
    });
  });
}

}  // namespace seqtrain::monotonic
