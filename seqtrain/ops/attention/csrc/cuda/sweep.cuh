// Gives each thread block one tile of rows, and walks it through its columns (see schedule.h).
//
// A thread block is one warpgroup, which fetches the next step's columns while it works on this step's. Several share
// a multiprocessor, so that one's products overlap another's exponentials, and nobody waits for a tile's start or end.
#pragma once

#include "boxes.cuh"

namespace seqtrain::attention {

constexpr int kStages = 2;
// Tiles start in bands of this many neighbours, which share their columns in L2, for one head after another. The bands
// with the longest walks come first.
constexpr int kBandTiles = 16;
// Under a mask of blocks any tiles may share columns, so heads are taken in teams whose columns have this many bytes.
constexpr int64_t kTeamBytes = 13 << 20;

// One list's tiles, in bands.
struct Order {
  Divisor band, bands;
  int tiles = 0;
  int64_t blocks = 0;
};

struct Sweep {
  Boxes boxes;       // of the first part's columns, which on the keys' side are all parts'
  Heads sources[2];  // k and v, or q and d_output
  Pass pass;
  Divisor heads, team;             // the heads of the rows' side
  Divisor sharers;                 // the query heads of a key head
  Order orders[Pass::kMostParts];  // on the queries' side, the first serves all parts
};

template <Side kRows, typename Shared, typename... Others>
void launch_sweep(Context& context, void (*kernel)(Problem, Sweep, Others...), const Problem& problem, const Pass& pass,
                  const Heads (&sources)[2], const Others&... others) {
  constexpr bool kQueries = kRows == Side::queries;
  const int heads = kQueries ? problem.heads : problem.key_heads;
  const int64_t all_heads = int64_t(problem.batch) * heads;
  if (all_heads == 0) return;
  const int64_t head_bytes = 2 * sizeof(Scalar) * problem.depth * greater(kQueries ? problem.keys : problem.queries, 1);
  const int64_t teams =
      problem.pattern.kind == Kind::blocks ? ceil_div(all_heads, greater<int64_t>(kTeamBytes / head_bytes, 1)) : 1;
  Sweep sweep{Boxes(problem, pass.parts[0].columns<kRows>(), kQueries ? problem.key_heads : problem.heads, sources),
              {sources[0], sources[1]},
              pass,
              heads,
              int(ceil_div(all_heads, teams)),
              problem.heads / problem.key_heads};
  for (int i = 0; i < (kQueries ? 1 : pass.count); ++i) {
    const int tiles = pass.parts[i].rows<kRows>().tiles(), bands = ceil_div(tiles, kBandTiles);
    if (tiles > 0)
      sweep.orders[i] = {ceil_div(tiles, bands), bands, tiles, round_up(tiles, bands) * round_up(all_heads, teams)};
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

  __device__ __forceinline__ static Hint of(int box, bool is_full) { return {2 * box + is_full}; }

  __device__ __forceinline__ bool is_box() const { return SEQTRAIN_USES_WGMMA && bits >= 0; }
  __device__ __forceinline__ int first_run() const { return bits >> 1; }
  __device__ __forceinline__ bool is_full() const { return bits & 1; }  // all rows meet all columns
};

template <Side kRows>
class Task {
 public:
  int item, head, key_head;  // on the keys' side, `head` is the first of the query heads

  __device__ __forceinline__ Task(const Problem& problem, const Sweep& sweep, Arrival (&arrivals)[kStages])
      : problem_(problem), sweep_(sweep), box_fetcher_(arrivals) {
    int rest = blockIdx.x;
    const auto take = [&](const Divisor& radix) {
      const int whole = rest;
      rest = radix.into(whole);
      return whole - rest * radix.value;
    };
    part_ = kRows == Side::keys && rest >= sweep.orders[0].blocks;
    if (part_) rest -= sweep.orders[0].blocks;
    const Order& order = sweep.orders[part_];
    const int in_band = take(order.band), in_team = take(sweep.team),
              number = take(order.bands) * order.band.value + in_band;
    rest = rest * sweep.team.value + in_team;
    const int own_head = take(sweep.heads);
    item = rest;
    head = kRows == Side::queries ? own_head : own_head * sweep.sharers.value;
    key_head = kRows == Side::queries ? sweep.sharers.into(own_head) : own_head;
    tile_ = sweep.pass.parts[part_].template rows<kRows>().first_tile() +
            (kRows == Side::queries ? order.tiles - 1 - number : number);
    exists_ = number < order.tiles && item < problem.batch;

    await_previous_kernel();
    length_ = problem.lengths.data && exists_ ? clamped<int64_t>(problem.lengths[item], 0, problem.keys) : problem.keys;
  }

  // False in the spare places of the last band and the last team.
  __device__ __forceinline__ bool exists() const { return exists_; }

  __device__ __forceinline__ int own_part() const { return part_; }

  // Where a head's queries start among all queries.
  __device__ __forceinline__ int64_t first_query(int of_head) const {
    return (int64_t(item) * problem_.heads + of_head) * problem_.queries;
  }

  __device__ __forceinline__ OwnRows own_rows() const { return {row_at(own_row(0)), row_at(own_row(1))}; }

  __device__ __forceinline__ Gather gather_rows() const {
    const int index = row_at(looked_up_row());
    return Gather(index < limit<kRows>() ? index : -1);
  }

  // Runs through the steps of one part and query head, whose columns take turns in the stages.
  //   fetch_more(stage, index)        fetches what else a step needs, given the index of `looked_up_row`
  //   meanwhile()                     runs while the first columns are on their way
  //   work(stage, fetch_next, hide)   calls fetch_next() once its first products are under way. hide(scores) sets
  //                                   those of the pairs that do not meet to -infinity.
  template <int kDepth, typename FetchMore, typename Meanwhile, typename Work>
  __device__ __forceinline__ void walk(Tile<kDepth> (&stages)[kStages][2], int part, int query_head,
                                       FetchMore fetch_more, Meanwhile meanwhile, Work work) {
    const Listing& columns = sweep_.pass.parts[part].template columns<kRows>();
    const Ranges ranges = ranges_in(sweep_.pass.parts[part]);
    const Walk walk = Walk::of<kRows>(problem_.pattern, query_head, tile_, ranges.span);
    const int source_head = kRows == Side::queries ? key_head : query_head;
    const Source first(sweep_.sources[0], item, source_head), second(sweep_.sources[1], item, source_head);
    const bool has_boxes = sweep_.boxes.exist && (kRows == Side::keys || part == 0);
    // Neighbouring tiles' walks begin at the end that they have in common, and so stay in step.
    const auto step_in = [&](int turn) { return kRows == Side::queries ? turn : walk.steps - 1 - turn; };

    Hint own_hint;  // each lane has one of the next turns'
    const auto fetch = [&](int turn, int stage) {
      if (turn % kWarp == 0) {
        const int start = walk.unbroken_start(step_in(lesser<int>(turn + threadIdx.x % kWarp, walk.steps - 1)));
        const auto is_within = [&](Range range) { return start >= range.begin && start + kTile <= range.end; };
        own_hint = Hint::of(has_boxes && is_within(walk.span) ? columns.run.into(start) : -1, is_within(ranges.common));
      }
      const Hint hint{__shfl_sync(kAllLanes, own_hint.bits, turn)};
      if (hint.is_box()) {
        box_fetcher_.fetch(stages[stage], stage, sweep_.boxes, hint.first_run(), source_head, item);
        fetch_more(stage, columns.base + hint.first_run() + looked_up_row());  // only queries, in order, have more
      } else {
        const int place = walk.at(step_in(turn), looked_up_group()).start + fetched_row(),
                  index = columns.index_at(place);
        const Gather gather(place < walk.span.end && index < limit<kColumns>() ? index : -1);
        stages[stage][0].fetch(first, gather);
        stages[stage][1].fetch(second, gather);
        fetch_more(stage, gather.own);
      }
      return hint;
    };

    Hint next{};
    if (walk.steps > 0) next = fetch(0, stage_);
    meanwhile();
#pragma unroll 1
    for (int turn = 0; turn < walk.steps; ++turn, stage_ ^= 1) {
      const Hint hint = next;
      await_copies(turn == 0 || !hint.is_box());
      __syncthreads();  // also frees the other stage
      if (hint.is_box()) box_fetcher_.await(stage_);
      const auto fetch_next = [&] {
        if (turn + 1 < walk.steps) next = fetch(turn + 1, stage_ ^ 1);
      };
      work(stage_, fetch_next, [&](Sums<kTile>& scores) {
        if (hint.is_full()) return;
#pragma unroll
        for (int group = 0; group < kGroups; ++group)
          hide(scores + group * kGroup / 2, walk.at(step_in(turn), group), ranges.own);
      });
    }
  }

  // The rows are still on their way if there was no step.
  __device__ __forceinline__ ~Task() { await_copies(false); }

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
  BoxFetcher box_fetcher_;
  bool exists_;
  int part_, tile_, length_;
  int stage_ = 0;  // goes on from one walk to the next, whose first fetch then needs no barrier
};

// How many thread blocks a multiprocessor should hold, which limits their registers.
constexpr int resident_blocks(int depth, int on_hopper) { return SEQTRAIN_USES_WGMMA && depth <= 64 ? on_hopper : 2; }

}  // namespace seqtrain::attention
