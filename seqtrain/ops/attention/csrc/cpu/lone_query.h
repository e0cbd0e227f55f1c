// The forward pass of forward.h for the few queries of cached generation, which would leave its lanes idle. Here the
// depth lies along the vectors, keys are read in place, and a thread takes a head's queries one by one.
#pragma once

#include "sweep.h"

namespace seqtrain::attention {

constexpr int kMostLoneQueries = 4;  // beyond which a whole group is no slower

template <int kDepth>
class LoneQuery {
 public:
  LoneQuery(const Problem& problem, const Head& head, int index, bool resumes)
      : k_(head.by_key(problem.k)),
        v_(head.by_key(problem.v)),
        output_(head.by_query(problem.output)[index]),
        log_total_(head.log_totals(problem)[index]),
        level_(natural(resumes ? log_total_ : kNothingSeen)) {
    for (int i = 0; i < kVectors; ++i) {
      q_[i] = load_reals(head.by_query(problem.q)[index] + i * kLanes, kLanes) * problem.scale;
      sums_[i] = resumes ? load_reals(output_ + i * kLanes, kLanes) : Vector(0);
    }
  }

  void see(int key) {
    waiting_[count_++] = key;
    if (count_ == kTile) add_waiting();
  }

  void finish() {
    if (count_) add_waiting();
    for (int i = 0; i < kVectors; ++i) store_reals(output_ + i * kLanes, sums_[i] * (1 / total_), kLanes);
    log_total_ = log_total_of(level_, total_);
  }

 private:
  static constexpr int kVectors = kDepth / kLanes;

  void add_waiting() {
    Real scores[kTile], level = level_;
    for (int key = 0; key < count_; ++key) {
      const Scalar* row = k_[waiting_[key]];
      prefetch(v_[waiting_[key]], kDepth);
      Vector dot(0);
      for (int i = 0; i < kVectors; ++i) dot = at::vec::fmadd(q_[i], load_reals(row + i * kLanes, kLanes), dot);
      level = greater(level, scores[key] = fold_lanes(dot, std::plus<Real>()));
    }
    Vector total(0);
    for_each_vector(count_, [&](int at, int count) {
      const Vector weights = flushed_exp(load_padded(scores + at, count, -kInfinity) - Vector(level));
      weights.store(scores + at);
      total = total + weights;
    });
    Vector sums[kVectors];
    const Real shrink = std::exp(level_ - level);
    for (int i = 0; i < kVectors; ++i) sums[i] = sums_[i] * shrink;
    for (int key = 0; key < count_; ++key) {
      const Scalar* row = v_[waiting_[key]];
      for (int i = 0; i < kVectors; ++i)
        sums[i] = at::vec::fmadd(Vector(scores[key]), load_reals(row + i * kLanes, kLanes), sums[i]);
    }
    std::copy_n(sums, kVectors, sums_);
    total_ = total_ * shrink + fold_lanes(total, std::plus<Real>());
    level_ = level;
    count_ = 0;
  }

  const HeadRows k_, v_;
  Scalar* const output_;
  Real& log_total_;
  Real level_, total_ = 1;
  Vector q_[kVectors], sums_[kVectors];
  int waiting_[kTile], count_ = 0;  // keys whose scores are taken together
};

// Calls body(index) for each key that the query at a place sees.
template <typename Body>
void for_each_key(const Problem& problem, const Pass& pass, const Head& head, int place, Body body) {
  for (const Part& part : std::span(pass.parts, pass.count)) {
    const Range range = part.columns_of<Side::queries>(problem, head.length, place);
    const Walk walk = Walk::of<Side::queries>(problem.pattern, head.number, place / kTile, range);
    for (int number = 0; number < walk.steps * kGroups; ++number) {
      const auto [start, viewers] = walk.at(number / kGroups, number % kGroups);
      if (!(viewers >> place % kTile / kGroup & 1)) continue;
      for (int key = greater(start, range.begin); key < lesser(start + kGroup, range.end); ++key)
        body(part.keys.index_at(key));
    }
  }
}

inline void attend_one_by_one(const Problem& problem, const Pass& pass, const Head& head) {
  with_size<32, kMostDepth>(problem.depth, [&](auto depth) {
    const Range places = pass.parts[0].queries.places;
    for (int place = places.begin; place < places.end; ++place) {
      const int index = pass.parts[0].row_at<Side::queries>(problem, place);
      if (index < 0) continue;
      LoneQuery<depth()> query(problem, head, index, pass.resumes);
      for_each_key(problem, pass, head, place, [&](int key) { query.see(key); });
      query.finish();
    }
  });
}

}  // namespace seqtrain::attention
