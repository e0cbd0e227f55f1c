// Scans along a row that is spread over threads, 8 consecutive positions each.
#pragma once

#include <cassert>

#include "../kernels.h"
#include "cuda/numbers.cuh"

namespace seqtrain::monotonic {
namespace {

constexpr int kSegment = 8;
constexpr int kMaxThreads = 512;
constexpr int kMaxWarps = kMaxThreads / kWarp;

// Longer rows are taken in tiles of kMaxThreads * kSegment positions.
inline int threads_for_row(int sources) { return lesser(round_up(ceil_div(sources, kSegment), kWarp), kMaxThreads); }

__device__ __forceinline__ int checked_length(const Shape& shape, int64_t item) {
  const int64_t length = shape.stated_length(item);
  assert(0 <= length && length <= shape.sources && "source_lengths must be between 0 and the number of positions");
  return int(length);
}

__device__ __forceinline__ int row_length(const Shape& shape, int64_t row) {
  return shape.lengths.data ? checked_length(shape, row / shape.targets) : shape.sources;
}

// Of a softmax's sum, which is at least 1, unless the window is empty and every term is 0.
__device__ __forceinline__ Real inverse_of_sum(Real sum) {
  const Real divisor = sum == 0 ? 1 : sum;
  if constexpr (std::is_same_v<Real, double>) return 1 / divisor;
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(float(divisor)));
  return result;
}

// A thread's positions of one row. With kAligned, rows start on 16-byte boundaries.
template <bool kAligned>
struct Segment {
  static constexpr int kCount = kAligned ? kVector : 1;
  using Part = std::conditional_t<kAligned, Pack<Scalar, kVector>, Scalar>;
  Part parts[kSegment / kCount];

  // Positions past the row's end repeat its last ones, so that no load is conditional and all can be in flight.
  __device__ __forceinline__ Segment(const Scalar* row, int first, int sources) {
#pragma unroll
    for (int i = 0; i < kSegment / kCount; ++i)
      parts[i] = *reinterpret_cast<const Part*>(row + lesser(first + i * kCount, sources - kCount));
  }

  __device__ __forceinline__ Real operator[](int k) const {
    if constexpr (kAligned) {
      return parts[k / kCount][k % kCount];
    } else {
      return Real(parts[k]);
    }
  }

  __device__ __forceinline__ static void store(Scalar* row, int first, int sources, const Real (&values)[kSegment]) {
#pragma unroll
    for (int k = 0; k < kSegment; k += kCount) {
      if (first + k >= sources) break;
      if constexpr (kAligned) {
        Part::from([&](int i) { return values[k + i]; }).store(row + first + k);
      } else {
        row[first + k] = Scalar(values[k]);
      }
    }
  }
};

// x -> scale * x + offset
struct Affine {
  Real scale = 1, offset = 0;

  __device__ __forceinline__ Real operator()(Real x) const { return scale * x + offset; }
};

__device__ __forceinline__ Affine followed_by(Affine first, Affine second) {
  return {first.scale * second.scale, second(first.offset)};
}
__device__ __forceinline__ ExpSum<Real> followed_by(ExpSum<Real> first, ExpSum<Real> second) {
  first.add(second);
  return first;
}

// Joins what the `width` threads of a row hold: a power of two up to a warp, or the whole block. T is a pair of Reals.
// A block-wide row needs a barrier between construction and `before`.
template <typename T, bool kReverse>
class RowScan {
 public:
  struct Storage {
    Real totals[kMaxWarps][2];
  };

  __device__ __forceinline__ RowScan(T own, int width, Storage& storage) : storage_(storage), warps_(width / kWarp) {
    const int lanes = lesser(width, kWarp), lane = threadIdx.x & (lanes - 1),
              place = kReverse ? lanes - 1 - lane : lane;
    own = inclusive<kReverse, kWarp>(own, place, lanes);
    const T previous = from_earlier<kReverse>(own, 1);
    in_warp_ = place > 0 ? previous : T{};
    if (warps_ > 1 && place == kWarp - 1) {
      const auto [first, second] = own;
      storage.totals[warp_place()][0] = first;
      storage.totals[warp_place()][1] = second;
    }
  }

  // All that the threads before this one hold, in the scan's direction.
  __device__ __forceinline__ T before() const {
    if (warps_ <= 1) return in_warp_;
    const int lane = threadIdx.x % kMaxWarps;
    const T total = lane < warp_place() ? T{storage_.totals[lane][0], storage_.totals[lane][1]} : T{};
    const auto [first, second] = inclusive<false, kMaxWarps>(total, lane, kMaxWarps);
    return followed_by(T{__shfl_sync(kAllLanes, first, kMaxWarps - 1), __shfl_sync(kAllLanes, second, kMaxWarps - 1)},
                       in_warp_);
  }

 private:
  __device__ __forceinline__ int warp_place() const {
    return kReverse ? warps_ - 1 - threadIdx.x / kWarp : threadIdx.x / kWarp;
  }

  template <bool kFromAbove>
  __device__ __forceinline__ static T from_earlier(T value, int distance) {
    const auto shuffle = [&](Real part) {
      return kFromAbove ? __shfl_down_sync(kAllLanes, part, distance) : __shfl_up_sync(kAllLanes, part, distance);
    };
    const auto [first, second] = value;
    return {shuffle(first), shuffle(second)};
  }

  template <bool kFromAbove, int kMaxLanes>
  __device__ __forceinline__ static T inclusive(T value, int place, int lanes) {
#pragma unroll
    for (int distance = 1; distance < kMaxLanes; distance *= 2) {
      if (distance >= lanes) break;
      const T earlier = from_earlier<kFromAbove>(value, distance);
      if (place >= distance) value = followed_by(earlier, value);
    }
    return value;
  }

  const Storage& storage_;
  int warps_;
  T in_warp_;
};

// The recurrence x = step(k)(x) over a row, rightward or leftward.
template <bool kReverse>
struct Recurrence : RowScan<Affine, kReverse> {
  template <typename Step>
  __device__ __forceinline__ Recurrence(int width, typename RowScan<Affine, kReverse>::Storage& storage, Step step)
      : RowScan<Affine, kReverse>(compose(step), width, storage) {}

  // The k-th of a thread's positions in the order visited.
  __device__ __forceinline__ static constexpr int position(int k) { return kReverse ? kSegment - 1 - k : k; }

  // Calls visit(k, x before, x after) at each of this thread's positions, and returns the last x. `x` enters the row.
  template <typename Step, typename Visit>
  __device__ __forceinline__ Real run(Real x, Step step, Visit visit) const {
    x = this->before()(x);
#pragma unroll
    for (int k = 0; k < kSegment; ++k) {
      const Real after = step(position(k))(x);
      visit(position(k), x, after);
      x = after;
    }
    return x;
  }

 private:
  template <typename Step>
  __device__ __forceinline__ static Affine compose(Step step) {
    Affine all = step(position(0));
#pragma unroll
    for (int k = 1; k < kSegment; ++k) all = followed_by(all, step(position(k)));
    return all;
  }
};

using Rightward = Recurrence<false>;
using Leftward = Recurrence<true>;

}  // namespace
}  // namespace seqtrain::monotonic
