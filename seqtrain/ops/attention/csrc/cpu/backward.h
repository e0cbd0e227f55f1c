// The gradients of kernels.h, in one sweep. A tile of queries goes through its keys as in forward.h, computes p and ds
// afresh, keeps its dq, and adds to dk and dv in memory.
//
// So a thread takes a whole key head, with its query heads. Key heads that would leave threads idle are split: each
// thread takes every so many tiles into sums of its own, which are then added up in order. Results therefore repeat
// for a given number of threads.
#pragma once

#include "sweep.h"

namespace seqtrain::attention {

// Each split costs memory, and time to clear and add up.
constexpr int kMostSplits = 16;

// One key head's dk and dv as Reals. A row before the first takes what is added for gaps.
class KeySums {
 public:
  enum Which { kDk, kDv };

  KeySums(const Problem& problem, Real* memory, int number)
      : depth_(problem.depth), size_(size(problem)), data_(memory + number * size_) {}

  static int64_t size(const Problem& problem) { return int64_t(problem.keys + 1) * 2 * problem.depth; }

  Real* row(Which which, int index) const { return data_ + (int64_t(index + 1) * 2 + which) * depth_; }

  void clear() const { std::fill_n(data_, size_, Real(0)); }

  // Adds the sum over i of weights[j][i] * queries[i] to each of a group's keys j.
  void add(Which which, const int* indices, const Square* weights, const Rows& queries, unsigned groups) const {
    Real* rows[kGroup];
    for (int key = 0; key < kGroup; ++key) rows[key] = row(which, indices[key]);
    for (int panel = 0; panel < queries.panels; ++panel) {
      multiply<false>({weights}, queries.in_panel(panel), groups, [&rows, panel](int key, int lane, const Vector& sum) {
        Real* total = rows[key] + panel * kGroup + lane;
        (Vector::loadu(total) + sum).store(total);
      });
    }
  }

 private:
  int depth_;
  int64_t size_;
  Real* data_;
};

inline Real dot(const Scalar* a, const Scalar* b, int depth) {
  Vector sum(0);
  for (int i = 0; i < depth; i += kLanes)
    sum = at::vec::fmadd(load_reals(a + i, kLanes), load_reals(b + i, kLanes), sum);
  return fold_lanes(sum, std::plus<Real>());
}

// Turns scores into p, and d_output . v into ds. A query's mean is that of d_output . v under p: d_output . output.
inline void differentiate_softmax(Square& scores, Square& slopes, const Line& log_totals, const Line& means) {
  for_each_lane([&](int lane) {
    const Vector log_total = log_totals.at(lane), mean = means.at(lane);
    for (int key = 0; key < kGroup; ++key) {
      const Vector weight = flushed_exp(scores.lines[key].at(lane) - log_total);
      scores.lines[key].set(lane, weight);
      slopes.lines[key].set(lane, weight * (slopes.lines[key].at(lane) - mean));
    }
  });
}

inline void differentiate_tile(const Problem& problem, const Gradients& gradients, const Pass& pass, const Head& head,
                               int number, const KeySums& key_sums) {
  const QueryTile tile(problem, pass, head, number);
  const int depth = problem.depth;
  const HeadRows upstream = head.by_query(gradients.d_output);
  Rows q(depth), turned_q(depth), d_output(depth), turned_d_output(depth), k(depth), v(depth), dq(depth);
  q.load(head.by_query(problem.q), tile.indices, tile.groups, problem.scale);
  d_output.load(upstream, tile.indices, tile.groups);
  turned_q.turn(q, tile.groups);
  turned_d_output.turn(d_output, tile.groups);
  if (pass.resumes) {
    dq.load(head.by_query(gradients.dq), tile.indices, tile.groups, 1 / problem.scale);
    dq.turn(dq, tile.groups);
  } else {
    dq.clear();
  }

  Line log_totals[kGroups] = {}, means[kGroups] = {}, ones;
  std::fill_n(ones.values, kGroup, Real(1));
  for (int row = 0; row < kTile; ++row) {
    const int index = tile.indices[row];
    if (index < 0) continue;
    log_totals[row / kGroup].values[row % kGroup] = natural(head.log_totals(problem)[index]);
    means[row / kGroup].values[row % kGroup] = dot(upstream[index], head.by_query(problem.output)[index], depth);
  }

  tile.for_each_step([&](const Step& step) {
    k.load(head.by_key(problem.k), step.indices, step.groups);
    v.load(head.by_key(problem.v), step.indices, step.groups);
    Square ds[kGroups][kGroups];  // by group of keys, then of queries
    for_each_bit(step.groups, [&](int key_group) {
      const int* indices = step.indices + key_group * kGroup;
      Square p[kGroups];
      unsigned viewers = 0;
      for (int group = 0; group < kGroups; ++group) {
        if (!(step.seen[group] >> key_group & 1)) continue;
        viewers |= 1 << group;
        take_dots(k, key_group, turned_q, group, p[group]);
        take_dots(v, key_group, turned_d_output, group, ds[key_group][group]);
        step.hide(key_group, group, p[group]);
        differentiate_softmax(p[group], ds[key_group][group], log_totals[group], means[group]);
      }
      key_sums.add(KeySums::kDk, indices, ds[key_group], q, viewers);
      key_sums.add(KeySums::kDv, indices, p, d_output, viewers);
    });
    for (int group = 0; group < kGroups; ++group) {
      if (step.seen[group]) add_weighted(k, {&ds[0][group], kGroups}, step.seen[group], ones, dq.of(group));
    }
  });

  dq.turn(dq, tile.groups);
  dq.store(head.by_query(gradients.dq), tile.indices, [&](int) { return problem.scale; });
}

// `key_head` counts through the key heads of all items.
struct Backward {
  const Problem& problem;
  const Gradients& gradients;
  Real* memory;  // of the KeySums

  int sharers() const { return problem.heads / problem.key_heads; }

  // Takes one of `splits` shares of a pass's tiles into the sums of the given number.
  void sweep(const Pass& pass, int64_t key_head, int sums, int split, int splits) const {
    const KeySums key_sums(problem, memory, sums);
    if (!pass.resumes) key_sums.clear();
    const int tiles = QueryTile::count(pass);
    for (int64_t task = split; task < int64_t(sharers()) * tiles; task += splits)
      differentiate_tile(problem, gradients, pass, {problem, key_head * sharers() + task / tiles}, task % tiles,
                         key_sums);
  }

  // Writes one of `splits` shares of the keys, from as many sums.
  void write(int64_t key_head, int first_sums, int split, int splits) const {
    const Head head(problem, key_head * sharers());
    const int share = ceil_div(problem.keys, splits);
    for (int key = split * share; key < lesser((split + 1) * share, problem.keys); ++key) {
      for (const auto which : {KeySums::kDk, KeySums::kDv}) {
        Scalar* to = head.by_key(which == KeySums::kDk ? gradients.dk : gradients.dv)[key];
        const Real* from = KeySums(problem, memory, first_sums).row(which, key);
        for (int i = 0; i < problem.depth; i += kLanes) {
          Vector total = Vector::loadu(from + i);
          for (int other = 1; other < splits; ++other)
            total = total + Vector::loadu(from + other * KeySums::size(problem) + i);
          store_reals(to + i, total, kLanes);
        }
      }
    }
  }
};

void differentiate(Context& context, const Problem& problem, const Gradients& gradients) {
  check_lengths(problem);
  const std::vector<Pass> passes = passes_of(problem);
  const int64_t cost = dense_cost(problem), key_heads = int64_t(problem.batch) * problem.key_heads;
  const int threads = lesser<int64_t>(at::get_num_threads(), 1 + cost / kThreadGrain);
  const int spare = key_heads % threads, splits = spare ? lesser(threads / spare, kMostSplits) : 1;
  const int64_t whole = splits > 1 ? key_heads - spare : key_heads;
  const int workers = lesser<int64_t>(whole, threads), shares = (key_heads - whole) * splits;
  const Backward backward{problem, gradients, context.scratch<Real>(greater(workers, shares) * KeySums::size(problem))};

  std::atomic<int64_t> next = 0;
  take_in_turn(workers, cost, [&](int worker) {
    for (int64_t key_head; (key_head = next++) < whole;) {
      for (const Pass& pass : passes) backward.sweep(pass, key_head, worker, 0, 1);
      backward.write(key_head, worker, 0, 1);
    }
  });
  for (const Pass& pass : passes) {
    take_in_turn(shares, cost,
                 [&](int share) { backward.sweep(pass, whole + share / splits, share, share % splits, splits); });
  }
  take_in_turn(shares, cost, [&](int share) {
    backward.write(whole + share / splits, share - share % splits, share % splits, splits);
  });
}

}  // namespace seqtrain::attention
