// On Hopper, the copy engine fetches those steps whose columns have no gap and lie evenly, as one box of each tensor.
// That is most steps, and it leaves the threads to the softmax. Elsewhere there are no such steps.
#pragma once

#include "../schedule.h"
#include "tiles.cuh"

namespace seqtrain::attention {

#if SEQTRAIN_USES_WGMMA

struct Boxes {
  CUtensorMap maps[2];  // by column, row of a run, run, head and item
  bool exist;

  Boxes(const Problem& problem, const Listing& listing, int heads, const Heads (&tensors)[2])
      : maps{}, exist(listing.is_even() && listing.places.end >= kTile && problem.batch > 0) {
    const int run = listing.run.value;
    for (int i = 0; exist && i < 2; ++i) {
      const Heads& tensor = tensors[i];
      const int64_t row = tensor.row_stride;
      maps[i] = hopper::tensor_map<5>(tensor.of<Scalar>(0, 0) + listing.base * row,
                                      {problem.depth, run, ceil_div(listing.places.end, run), heads, problem.batch},
                                      {row, row * listing.period.value, tensor.head_stride, tensor.batch_stride},
                                      {lesser(problem.depth, hopper::kSwizzleColumns), run, kTile / run, 1, 1});
    }
  }
};

using Arrival = hopper::Barrier;

// A thread block's account of its boxes, which take turns in stages.
class BoxFetcher {
 public:
  template <int kStages>
  __device__ __forceinline__ explicit BoxFetcher(Arrival (&arrivals)[kStages])
      : arrivals_(arrivals), leads_(hopper::uniform(own_group()) == 0) {
    // The others first look at them after a barrier.
    if (!leads_) return;
    if (threadIdx.x < kStages) arrivals[threadIdx.x].initialise(1);
    hopper::fence_async_proxy();
    __syncwarp();
  }

  template <int kDepth>
  __device__ __forceinline__ void fetch(Tile<kDepth> (&tiles)[2], int stage, const Boxes& boxes, int run, int head,
                                        int item) {
    if (!leads_ || !hopper::elect_one()) return;
    arrivals_[stage].arrive_expecting(sizeof(tiles));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int column = 0; column < kDepth; column += hopper::kSwizzleColumns) {
        hopper::copy_box(hopper::shared_address(tiles[i].bytes + column * kTile * sizeof(Scalar)), boxes.maps[i],
                         {column, 0, run, head, item}, arrivals_[stage]);
      }
    }
  }

  __device__ __forceinline__ void await(int stage) {
    arrivals_[stage].wait(parities_ >> stage & 1);
    parities_ ^= 1 << stage;
  }

 private:
  Arrival* arrivals_;
  bool leads_;
  int parities_ = 0;
};

#else

struct Boxes {
  static constexpr bool exist = false;
  Boxes(const auto&...) {}
};

struct Arrival {};

struct BoxFetcher {
  __device__ explicit BoxFetcher(Arrival*) {}
  __device__ void fetch(const auto&...) {}
  __device__ void await(int) {}
};

#endif

}  // namespace seqtrain::attention
