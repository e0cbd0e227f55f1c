// Walks a tile of queries through its keys (see schedule.h), and says which squares of each step hold any pairs.
#pragma once

#include <span>

#include "../schedule.h"
#include "squares.h"

namespace seqtrain::attention {

inline void check_lengths(const Problem& problem) {
  for (int item = 0; problem.lengths.data && item < problem.batch; ++item) {
    TORCH_CHECK_VALUE(0 <= problem.lengths[item] && problem.lengths[item] <= problem.keys,
                      "lengths must be between 0 and the ", problem.keys, " keys, got ", problem.lengths[item]);
  }
}

// One query head of one item.
struct Head {
  int item, number, key_number;
  int length;  // of the keys

  // `index` counts through the heads of all items.
  Head(const Problem& problem, int64_t index)
      : item(index / problem.heads),
        number(index % problem.heads),
        key_number(number / (problem.heads / problem.key_heads)),
        length(problem.lengths.data ? problem.lengths[item] : problem.keys) {}

  HeadRows by_query(const Heads& tensor) const { return {tensor, item, number}; }
  HeadRows by_key(const Heads& tensor) const { return {tensor, item, key_number}; }

  Real* log_totals(const Problem& problem) const {
    return problem.log_totals + (int64_t(item) * problem.heads + number) * problem.queries;
  }
};

// For deciding whether threads are worth waking: the multiply-adds of one product if the pattern were dense, in
// vectors.
inline int64_t dense_cost(const Problem& problem) {
  const double pairs = double(problem.batch) * problem.heads * problem.queries * problem.keys;
  return lesser(pairs * problem.depth / kLanes, 1e15);
}

// The keys that each of a group's queries sees in one part.
struct GroupRanges {
  Range own[kGroup];
  Range span{INT32_MAX, 0}, common{0, INT32_MAX};  // their union and intersection

  void set(int row, Range range) {
    own[row] = range;
    if (!range.empty()) span = {lesser(span.begin, range.begin), greater(span.end, range.end)};
    common = {greater(common.begin, range.begin), lesser(common.end, range.end)};
  }
};

struct Step {
  const GroupRanges* ranges;
  int starts[kGroups];
  int indices[kTile];           // of the keys in `groups`, or -1 for a gap
  unsigned groups = 0;          // of keys, that any query sees
  unsigned seen[kGroups] = {};  // the same for each group of queries

  // Sets the scores of the pairs that do not meet to -infinity.
  void hide(int key_group, int group, Square& scores) const {
    const GroupRanges& of_group = ranges[group];
    const int start = starts[key_group];
    if (start >= of_group.common.begin && start + kGroup <= of_group.common.end) return;
    Line begins, ends;
    for (int row = 0; row < kGroup; ++row) {
      begins.values[row] = of_group.own[row].begin - start;
      ends.values[row] = of_group.own[row].end - start;
    }
    for_each_lane([&](int lane) {
      for (int key = 0; key < kGroup; ++key) {
        const Vector place(key), meets = (place >= begins.at(lane)) & (place < ends.at(lane));
        scores.lines[key].set(lane, Vector::blendv(Vector(-kInfinity), scores.lines[key].at(lane), meets));
      }
    });
  }
};

class QueryTile {
 public:
  int indices[kTile];   // of the queries, or -1 for a gap
  unsigned groups = 0;  // that hold any

  // `number` counts from the pass's last tile, since the longest walks should start first.
  QueryTile(const Problem& problem, const Pass& pass, const Head& head, int number)
      : problem_(problem),
        pass_(pass),
        head_(head),
        tile_(pass.parts[0].queries.first_tile() + count(pass) - 1 - number) {
    for (int row = 0; row < kTile; ++row) {
      indices[row] = pass.parts[0].row_at<Side::queries>(problem, tile_ * kTile + row);
      groups |= (indices[row] >= 0) << row / kGroup;
    }
  }

  static int count(const Pass& pass) { return pass.parts[0].queries.tiles(); }

  template <typename Body>
  void for_each_step(Body body) const {
    for (const Part& part : std::span(pass_.parts, pass_.count)) {
      GroupRanges ranges[kGroups];
      Range span{INT32_MAX, 0};
      for_each_bit(groups, [&](int group) {
        for (int row = 0; row < kGroup; ++row)
          ranges[group].set(
              row, part.columns_of<Side::queries>(problem_, head_.length, tile_ * kTile + group * kGroup + row));
        span = {lesser(span.begin, ranges[group].span.begin), greater(span.end, ranges[group].span.end)};
      });
      const Walk walk = Walk::of<Side::queries>(problem_.pattern, head_.number, tile_, span);
      for (int number = 0; number < walk.steps; ++number) body(step_of(part, walk, number, ranges));
    }
  }

 private:
  Step step_of(const Part& part, const Walk& walk, int number, const GroupRanges* ranges) const {
    Step step;
    step.ranges = ranges;
    for (int key_group = 0; key_group < kGroups; ++key_group) {
      const auto [start, viewers] = walk.at(number, key_group);
      step.starts[key_group] = start;
      for (int group = 0; group < kGroups; ++group) {
        const bool overlaps = start < ranges[group].span.end && start + kGroup > ranges[group].span.begin;
        step.groups |= step.seen[group] |= (overlaps && viewers >> group & 1) << key_group;
      }
      for (int key = 0; key < kGroup; ++key) {
        const int index = part.keys.index_at(start + key);
        const bool is_real = start + key < walk.span.end && unsigned(index) < unsigned(head_.length);
        step.indices[key_group * kGroup + key] = is_real ? index : -1;
      }
    }
    return step;
  }

  const Problem& problem_;
  const Pass& pass_;
  const Head& head_;
  int tile_;
};

// The kernels' scores are in natural logarithms, and `log_totals` in binary ones.
inline Real natural(Real log_total) { return log_total / kLog2OfE; }
inline Real log_total_of(Real level, Real total) { return greater((level + std::log(total)) * kLog2OfE, kNothingSeen); }

}  // namespace seqtrain::attention
