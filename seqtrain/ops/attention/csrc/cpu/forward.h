// The output and log_total of kernels.h. A thread takes a tile of queries through their keys, and keeps for each query
// its highest score m so far, the sum of exp(s - m), and that of exp(s - m) v. Queries lie along the vectors, so the
// softmax never looks across lanes, and keys are read as they are stored.
#pragma once

#include "lone_query.h"
#include "sweep.h"

namespace seqtrain::attention {

// Of one group of queries.
struct Softmax {
  Line levels, totals;

  // Turns scores into weights, and returns the factor by which the earlier ones shrink.
  Line weigh(Square* scores, unsigned key_groups) {
    Line shrink;
    for_each_lane([&](int lane) {
      Vector level = levels.at(lane), total(0);
      for_each_bit(key_groups, [&](int key_group) {
        const Line* lines = scores[key_group].lines;
        Vector highest = lines[0].at(lane);
        for (int key = 1; key < kGroup; ++key) highest = at::vec::clamp_min(lines[key].at(lane), highest);
        level = at::vec::clamp_min(highest, level);
      });
      for_each_bit(key_groups, [&](int key_group) {
        for (Line& line : scores[key_group].lines) {
          const Vector weight = flushed_exp(line.at(lane) - level);
          line.set(lane, weight);
          total = total + weight;
        }
      });
      shrink.set(lane, flushed_exp(levels.at(lane) - level));
      totals.set(lane, at::vec::fmadd(totals.at(lane), shrink.at(lane), total));
      levels.set(lane, level);
    });
    return shrink;
  }
};

inline void attend_tile(const Problem& problem, const Pass& pass, const Head& head, int number) {
  const QueryTile tile(problem, pass, head, number);
  Rows q(problem.depth), k(problem.depth), v(problem.depth), sums(problem.depth);
  q.load(head.by_query(problem.q), tile.indices, tile.groups, problem.scale);
  q.turn(q, tile.groups);

  // What an earlier pass wrote counts as one key, with its log_total for a score.
  Real* log_totals = head.log_totals(problem);
  Softmax softmaxes[kGroups];
  for (int row = 0; row < kTile; ++row) {
    const bool resumes = pass.resumes && tile.indices[row] >= 0;
    softmaxes[row / kGroup].levels.values[row % kGroup] =
        natural(resumes ? log_totals[tile.indices[row]] : kNothingSeen);
    softmaxes[row / kGroup].totals.values[row % kGroup] = 1;
  }
  if (pass.resumes) {
    sums.load(head.by_query(problem.output), tile.indices, tile.groups);
    sums.turn(sums, tile.groups);
  } else {
    sums.clear();
  }

  tile.for_each_step([&](const Step& step) {
    k.load(head.by_key(problem.k), step.indices, step.groups);
    v.load(head.by_key(problem.v), step.indices, step.groups);
    for (int group = 0; group < kGroups; ++group) {
      if (!step.seen[group]) continue;
      Square scores[kGroups];
      for_each_bit(step.seen[group], [&](int key_group) {
        take_dots(k, key_group, q, group, scores[key_group]);
        step.hide(key_group, group, scores[key_group]);
      });
      const Line shrink = softmaxes[group].weigh(scores, step.seen[group]);
      add_weighted(v, {scores}, step.seen[group], shrink, sums.of(group));
    }
  });

  const auto total_of = [&](int row) { return softmaxes[row / kGroup].totals.values[row % kGroup]; };
  sums.turn(sums, tile.groups);
  sums.store(head.by_query(problem.output), tile.indices, [&](int row) { return 1 / total_of(row); });
  for (int row = 0; row < kTile; ++row) {
    if (tile.indices[row] >= 0)
      log_totals[tile.indices[row]] = log_total_of(softmaxes[row / kGroup].levels.values[row % kGroup], total_of(row));
  }
}

void attend(Context&, const Problem& problem) {
  check_lengths(problem);
  const int64_t heads = int64_t(problem.batch) * problem.heads;
  for (const Pass& pass : passes_of(problem)) {
    if (problem.queries <= kMostLoneQueries) {
      take_in_turn(heads, dense_cost(problem),
                   [&](int64_t head) { attend_one_by_one(problem, pass, {problem, head}); });
      continue;
    }
    const int tiles = QueryTile::count(pass);
    take_in_turn(heads * tiles, dense_cost(problem),
                 [&](int64_t task) { attend_tile(problem, pass, {problem, task / tiles}, task % tiles); });
  }
}

}  // namespace seqtrain::attention
