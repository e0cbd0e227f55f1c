// Gives each thread block one tile of rows, and walks it through its columns (see schedule.h).
//
// A thread block is one warpgroup, which fetches the next step's columns while it works on this step's. Several share
// a multiprocessor, so that one's products overlap another's exponentials, and nobody waits for a tile's start or end.
#pragma once

#include "../schedule.h"
#include "tiles.cuh"

namespace seqtrain::attention {

constexpr int kStages = 2;

// Tiles start in bands: this many neighbours, which share their columns in L2, for one head after another. The bands
// with the longest walks come first. Under a mask of blocks any tiles may share, so a band is a whole head.
constexpr int kBandTiles = 16;

// The order of one list's tiles.
struct Order {
  Divisor band;
  int tiles = 0;
  int64_t blocks = 0;
};

// In an even list of columns, how far each of a step's groups lies from the first.
struct Spacing {
  bool is_even;
  int offsets[kGroups];
};

struct Sweep {
  Pass pass;
  Spacing spacing;  // of the first part's columns, which on the keys' side are all parts'
  Order orders[Pass::kMostParts];  // on the queries' side, the first serves all parts
  Divisor batch, heads;            // the heads of the rows' side
  Divisor sharers;                 // the query heads of a key head
};

template <Side kRows, typename Shared, typename... Others>
void launch_sweep(Context& context, void (*kernel)(Problem, Sweep, Others...), const Problem& problem, const Pass& pass,
                  const Others&... others) {
  const int heads = kRows == Side::queries ? problem.heads : problem.key_heads;
  Sweep sweep{pass, {}, {}, greater(problem.batch, 1), heads, problem.heads / problem.key_heads};
  const Listing& columns = pass.parts[0].columns<kRows>();
  sweep.spacing.is_even = columns.is_even();
  for (int group = 0; group < kGroups; ++group) sweep.spacing.offsets[group] = columns.index_at(group * kGroup) - columns.base;
  for (int i = 0; i < (kRows == Side::queries ? 1 : pass.count); ++i) {
    const int tiles = pass.parts[i].rows<kRows>().tiles();
    const int bands = problem.pattern.kind == Kind::blocks ? 1 : ceil_div(tiles, kBandTiles);
    if (tiles > 0)
      sweep.orders[i] = {ceil_div(tiles, bands), tiles, int64_t(round_up(tiles, bands)) * problem.batch * heads};
  }
  launch(context, kernel, {sweep.orders[0].blocks + sweep.orders[1].blocks, kThreads, sizeof(Shared)}, problem, sweep,
         others...);
}

template <typename Shared>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// What spares most steps a lookup for each row, and the masking of their scores.
struct Hint {
  int bits;

  __device__ __forceinline__ explicit Hint(int packed) : bits(packed) {}
  __device__ __forceinline__ Hint(int first_index, bool is_full) : bits(2 * first_index + is_full) {}

  // Of the first column, if the step has no gap and an even Spacing, or else -1.
  __device__ __forceinline__ int first_index() const { return bits >> 1; }
  // Whether all rows meet all columns.
  __device__ __forceinline__ bool is_full() const { return bits & 1; }
};

template <Side kRows>
class Task {
 public:
  int item, head, key_head;  // on the keys' side, `head` is the first of the query heads

  __device__ __forceinline__ Task(const Problem& problem, const Sweep& sweep) : problem_(problem), sweep_(sweep) {
    int rest = blockIdx.x;
    const auto take = [&](const Divisor& radix) {
      const int whole = rest;
      rest = radix.into(whole);
      return whole - rest * radix.value;
    };
    part_ = kRows == Side::keys && rest >= sweep.orders[0].blocks;
    if (part_) rest -= sweep.orders[0].blocks;
    const Order& order = sweep.orders[part_];
    const int in_band = take(order.band), own_head = take(sweep.heads);
    item = take(sweep.batch);
    head = kRows == Side::queries ? own_head : own_head * sweep.sharers.value;
    key_head = kRows == Side::queries ? sweep.sharers.into(own_head) : own_head;
    const int number = rest * order.band.value + in_band;
    tile_ = number < order.tiles ? sweep.pass.parts[part_].template rows<kRows>().first_tile() +
                                       (kRows == Side::queries ? order.tiles - 1 - number : number)
                                 : -1;

    await_previous_kernel();
    length_ = problem.lengths.data ? clamped<int64_t>(problem.lengths[item], 0, problem.keys) : problem.keys;
  }

  // False in the spare places of the last band.
  __device__ __forceinline__ bool exists() const { return tile_ >= 0; }

  __device__ __forceinline__ int own_part() const { return part_; }

  // Where a head's queries start among all queries.
  __device__ __forceinline__ int64_t first_query(int of_head) const {
    return (int64_t(item) * problem_.heads + of_head) * problem_.queries;
  }

  __device__ __forceinline__ OwnRows own_rows() const { return {row_at(own_row(0)), row_at(own_row(1))}; }

  __device__ __forceinline__ Gather<true> gather_rows() const {
    const int index = row_at(looked_up_row());
    return gather_from(index < limit<kRows>() ? index : -1);
  }

  // Runs through the steps of one part and query head. Their columns take turns in kStages stages.
  //   fetch(stage, gather)            starts to fetch a step's columns
  //   meanwhile()                     runs while the first are on their way
  //   work(stage, fetch_next, hide)   calls fetch_next() once its first products are under way. hide(scores) sets
  //                                   those of the pairs that do not meet to -infinity.
  template <typename Fetch, typename Meanwhile, typename Work>
  __device__ __forceinline__ void walk(int part, int query_head, Fetch fetch, Meanwhile meanwhile, Work work) {
    const Listing& columns = sweep_.pass.parts[part].template columns<kRows>();
    const Ranges ranges = ranges_in(sweep_.pass.parts[part]);
    const Walk walk = Walk::of<kRows>(problem_.pattern, query_head, tile_, ranges.span);
    // Neighbouring tiles' walks begin at the end that they have in common, and so stay in step.
    const auto in_order = [&](int turn) { return kRows == Side::queries ? turn : walk.steps - 1 - turn; };
    const auto covers = [](Range range, int start) { return start >= range.begin && start + kTile <= range.end; };
    const bool is_even = sweep_.spacing.is_even && (kRows == Side::keys || part == 0);
    const int row_offset = kRows == Side::keys ? fetched_row() : columns.index_at(fetched_row()) - columns.base;

    // Each lane works out the Hint of one of a warp's worth of turns.
    int hints;
    const auto prepare = [&](int turn, int stage) {
      if (turn % kWarp == 0) {
        const int start = walk.unbroken_start(in_order(lesser<int>(turn + threadIdx.x % kWarp, walk.steps - 1)));
        hints = Hint(is_even && covers(walk.span, start) ? columns.index_at(start) : -1, covers(ranges.common, start)).bits;
      }
      const Hint hint(__shfl_sync(kAllLanes, hints, turn));
      if (hint.first_index() >= 0) {
        Gather<false> gather;
#pragma unroll
        for (int group = 0; group < kGroups; ++group) gather.indices[group] = hint.first_index() + row_offset + sweep_.spacing.offsets[group];
        gather.own = kRows == Side::keys ? hint.first_index() + looked_up_row() : hint.first_index() + row_offset + sweep_.spacing.offsets[looked_up_group()];
        fetch(stage, gather);
      } else {
        const int place = walk.at(in_order(turn), looked_up_group()).start + fetched_row(), index = columns.index_at(place);
        fetch(stage, gather_from(place < walk.span.end && index < limit<kColumns>() ? index : -1));
      }
      return hint;
    };

    Hint next(0);
    if (walk.steps > 0) next = prepare(0, stage_);
    meanwhile();
#pragma unroll 1
    for (int turn = 0; turn < walk.steps; ++turn, stage_ ^= 1) {
      const bool is_full = next.is_full();
      const auto fetch_next = [&] {
        if (turn + 1 < walk.steps) next = prepare(turn + 1, stage_ ^ 1);
      };
      await_tiles();
      work(stage_, fetch_next, [&](Sums<kTile>& scores) {
        if (is_full) return;
#pragma unroll
        for (int group = 0; group < kGroups; ++group) hide(scores + group * kGroup / 2, walk.at(in_order(turn), group), ranges.own);
      });
    }
  }

  // The rows are still on their way if there was no step.
  __device__ __forceinline__ ~Task() {
    ampere::commit_copies();
    ampere::await_copies<0>();
  }

 private:
  static constexpr Side kColumns = kRows == Side::queries ? Side::keys : Side::queries;

  struct Ranges {
    Range own[2];        // of this thread's rows
    Range span, common;  // the union and the intersection of the tile's
  };

  template <Side kSide>
  __device__ __forceinline__ int limit() const {
    return kSide == Side::queries ? problem_.queries : length_;
  }

  __device__ __forceinline__ int row_at(int row) const {
    return sweep_.pass.parts[part_].template row_at<kRows>(problem_, tile_ * kTile + row);
  }

  // Every warp looks at all rows, which saves a barrier.
  __device__ __forceinline__ Ranges ranges_in(const Part& part) const {
    const int place = tile_ * kTile + threadIdx.x % kWarp;
    const Range top = part.columns_of<kRows>(problem_, length_, place),
                bottom = part.columns_of<kRows>(problem_, length_, place + kWarp);
    const auto lowest = [](int a, int b) { return __reduce_min_sync(kAllLanes, lesser(a, b)); };
    const auto highest = [](int a, int b) { return __reduce_max_sync(kAllLanes, greater(a, b)); };
    Ranges ranges;
    ranges.span = {lowest(top.empty() ? INT32_MAX : top.begin, bottom.empty() ? INT32_MAX : bottom.begin),
                   highest(top.empty() ? 0 : top.end, bottom.empty() ? 0 : bottom.end)};
    ranges.common = {highest(top.begin, bottom.begin), lowest(top.end, bottom.end)};
    const Range held = own_row(0) < kWarp ? top : bottom;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      ranges.own[half] = {__shfl_sync(kAllLanes, held.begin, own_row(half)),
                          __shfl_sync(kAllLanes, held.end, own_row(half))};
    return ranges;
  }

  __device__ __forceinline__ static void hide(Real* scores, Group group, const Range (&own)[2]) {
    const int first = group.start + own_column();
#pragma unroll
    for (int i = 0; i < kGroup / 2; ++i) {
      const Range range = own[half_of(i)];
      const int end = group.viewers >> own_group() & 1 ? range.end - first : 0;
      if (column_of(i) < range.begin - first || column_of(i) >= end) scores[i] = -kInfinity;
    }
  }

  const Problem& problem_;
  const Sweep& sweep_;
  int part_, tile_, length_;
  int stage_ = 0;  // goes on from one walk to the next, whose first fetch then needs no barrier
};

// How many thread blocks a multiprocessor should hold, which limits their registers.
constexpr int resident_blocks(int depth, int on_hopper) { return SEQTRAIN_USES_WGMMA && depth <= 64 ? on_hopper : 2; }

}  // namespace seqtrain::attention
