// Cuts a pattern into parts whose tiles are nearly full, for the CPU and the GPU alike.
//
// A part lists some of the queries and some of the keys, in an order in which each query sees one range of the listed
// keys, and each key is seen by one range of the listed queries. So the two sides are treated alike: a tile's "rows"
// are of one side, and walk through "columns" of the other. No pair is in two parts.
//   fixed    the summary keys, gathered, which all later queries see; and the other keys, which their block sees
//   strided  a window; and both sides transposed, so that positions a stride apart are neighbours
//   blocks   one part, whose ranges only apply causality and lengths to the steps that the mask lists
#pragma once

#include <bit>
#include <vector>

#include "kernels.h"

namespace seqtrain::attention {

enum class Side { queries, keys };

constexpr int kEndless = 1 << 29;

// Divides numbers from 0 to 2^31 - 1 by multiplying.
struct Divisor {
  int value;
  uint32_t shift, factor;

  Divisor(int divisor = 1)
      : value(divisor),
        shift(std::bit_width(uint32_t(divisor - 1))),
        factor((uint64_t(1) << 32) * ((uint64_t(1) << shift) - divisor) / divisor + 1) {}

  SEQTRAIN_INLINE int into(int n) const { return (uint32_t(uint64_t(uint32_t(n)) * factor >> 32) + n) >> shift; }
};

struct Range {
  int begin, end;

  SEQTRAIN_INLINE bool empty() const { return begin >= end; }
};

// A list of a tensor's rows, made of runs. Indices that fall outside the tensor are gaps in the list.
struct Listing {
  Range places;  // that are in use. The first is a multiple of kTile.
  int base = 0;
  Divisor run, period;
  bool transposed = false;  // a run's rows are `period` apart and the runs 1 apart, rather than the other way round
  int step = 1, jump = 0;   // from one place to the next, and on top of that from one run to the next

  static Listing in_order(int count, int shift = 0) { return {{shift / kTile * kTile, count + shift}, -shift}; }

  // `run` rows of every `period`, from `base` on.
  static Listing gathered(int count, int base, int run, int period) {
    Listing listing{{}, base, run, period, false, 1, period - run};
    listing.places.end = listing.places_before(count, 0);
    return listing;
  }

  // Run r holds the rows base + r, base + r + period and so on.
  static Listing by_residue(int count, int base, int runs, int period) {
    const int run = greater(ceil_div(count - base, period), 1);
    return {{0, runs * run}, base, run, period, true, period, 1 - run * period};
  }

  SEQTRAIN_INLINE int first_tile() const { return places.begin / kTile; }
  SEQTRAIN_INLINE int tiles() const { return ceil_div(places.end - places.begin, kTile); }

  // Meaningless past the last place.
  SEQTRAIN_INLINE int index_at(int place) const {
    return int(uint32_t(base) + uint32_t(place) * step + uint32_t(run.into(place)) * jump);
  }

  // Whether the rows of every step lie alike. A span then starts at the start of a run.
  SEQTRAIN_INLINE bool is_even() const { return !transposed && kTile % run.value == 0; }

  // The first place whose row is not before `index`. In a transposed list, that is within the given run.
  SEQTRAIN_INLINE int places_before(int index, int in_run) const {
    if (transposed) return in_run * run.value + period.into(index - base - in_run + period.value - 1);
    const int distance = greater(index - base, 0), periods = period.into(distance);
    return periods * run.value + lesser(distance - periods * period.value, run.value);
  }
};

// A query sees a key if it comes from `nearest` to `reach` - 1 positions after it, and in the same block.
struct Part {
  Listing queries, keys;
  int nearest = 0, reach = kEndless;
  Divisor block = kEndless;

  template <Side kRows>
  SEQTRAIN_INLINE const Listing& rows() const {
    return kRows == Side::queries ? queries : keys;
  }
  template <Side kRows>
  SEQTRAIN_INLINE const Listing& columns() const {
    return kRows == Side::queries ? keys : queries;
  }

  // The index of the row at a place, or -1 if there is none.
  template <Side kRows>
  SEQTRAIN_INLINE int row_at(const Problem& problem, int place) const {
    const int index = rows<kRows>().index_at(place), count = kRows == Side::queries ? problem.queries : problem.keys;
    return place < rows<kRows>().places.end && unsigned(index) < unsigned(count) ? index : -1;
  }

  // The places of the columns that a row meets, in a sequence of `length` keys. None of them is a gap.
  template <Side kRows>
  SEQTRAIN_INLINE Range columns_of(const Problem& problem, int length, int place) const {
    const int index = row_at<kRows>(problem, place), offset = problem.keys - problem.queries;
    Range indices;
    if constexpr (kRows == Side::queries) {
      const int position = index + offset, block_start = block.into(greater(position, 0)) * block.value;
      indices = {greater(position - reach + 1, block_start), lesser(position - nearest + 1, length)};
    } else {
      const int end =
          index < length ? lesser(index + reach, (block.into(greater(index, 0)) + 1) * block.value) : offset;
      indices = {greater(index + nearest - offset, 0), lesser(end - offset, problem.queries)};
    }
    if (index < 0 || indices.empty()) return {0, 0};
    const int run = rows<kRows>().run.into(place);
    return {columns<kRows>().places_before(indices.begin, run), columns<kRows>().places_before(indices.end, run)};
  }
};

// Parts that list the queries alike and have no key in common, so that one sweep of either side covers them all.
struct Pass {
  static constexpr int kMostParts = 2;
  Part parts[kMostParts];
  int count = 1;
  bool resumes = false;  // goes on from what the first pass wrote, which was every row of either side
};

inline std::vector<Pass> passes_of(const Problem& problem) {
  const Pattern& pattern = problem.pattern;
  const int size = pattern.size, summary = pattern.summary, offset = problem.keys - problem.queries;
  const Listing queries = Listing::in_order(problem.queries, pattern.by_position ? offset : 0),
                keys = Listing::in_order(problem.keys);
  if (pattern.kind == Kind::blocks) return {{{{queries, keys, pattern.causal ? 0 : -kEndless}}}};

  const Part window{queries, keys, 0, size};
  if (pattern.kind == Kind::window || size >= problem.keys) return {{{window}}};
  if (pattern.kind == Kind::strided) {
    const int runs = lesser(size, problem.queries), base = -((-offset % size + size) % size);
    const Part far{Listing::by_residue(problem.queries, 0, runs, size),
                   Listing::by_residue(problem.keys, base, runs, size), size};
    return {{{window}}, {{far}, 1, true}};
  }
  Pass pass{.count = 0};
  if (summary > 0) pass.parts[pass.count++] = {queries, Listing::gathered(problem.keys, size - summary, summary, size)};
  if (summary < size)
    pass.parts[pass.count++] = {queries, Listing::gathered(problem.keys, 0, size - summary, size), 0, kEndless, size};
  return {pass};
}

constexpr int kAllViewers = (1 << kGroups) - 1;

// One of a step's groups of columns.
struct Group {
  int start;    // its first place
  int viewers;  // a bit for each of the tile's groups of rows that may meet it
};

// The steps of one tile of rows through one part. A column at or past `span.end` must be taken as a gap.
struct Walk {
  // `span` covers all that the rows meet. `head` is a query head.
  template <Side kRows>
  SEQTRAIN_INLINE static Walk of(const Pattern& pattern, int head, int tile, Range span) {
    if (span.empty()) return {span, nullptr, 0};
    if (pattern.kind != Kind::blocks) return {span, nullptr, ceil_div(span.end - span.begin, kTile)};
    const StepStarts& table = kRows == Side::queries ? pattern.query_starts : pattern.key_starts;
    const int* starts = table.data + int64_t(head) * table.head_stride + tile;
    const auto start_of = [&](int step, int group) { return pattern.steps[step].entries[group] & -kGroup; };
    int first = starts[0], last = starts[1];
    if (first == last) return {span, nullptr, 0};
    const auto reaches_span = [&](int step) { return start_of(step, kGroups - 1) + kGroup > span.begin; };
    const auto is_past_span = [&](int step) { return start_of(step, 0) >= span.end; };
    const bool begins_early = !reaches_span(first), ends_late = is_past_span(last - 1);
    if (begins_early) first = first_where(first, last, reaches_span);
    if (ends_late) last = first_where(first, last, is_past_span);
    return {span, pattern.steps + first, last - first};
  }

  SEQTRAIN_INLINE Group at(int step, int group) const {
    if (!listed) return {span.begin + step * kTile + group * kGroup, kAllViewers};
    const int entry = listed[step].entries[group];
    return {entry & -kGroup, entry & kAllViewers};
  }

  // The step's first place if all rows may meet it and the next kTile - 1, or else -1.
  SEQTRAIN_INLINE int unbroken_start(int step) const {
    if (!listed) return span.begin + step * kTile;
    const ListedStep own = listed[step];
    const int* entries = own.entries;
    const bool unbroken = (entries[0] & entries[1] & entries[2] & entries[3] & kAllViewers) == kAllViewers &&
                          entries[3] - entries[0] == kTile - kGroup;
    return unbroken ? entries[0] - kAllViewers : -1;
  }

  Range span;
  const ListedStep* listed;  // or null, if the steps simply cover the span
  int steps;
};

}  // namespace seqtrain::attention
