// The transducer lattice, one cell at a time, for the CPU and CUDA alike.
//
//   alpha(t, u) = log sum over arcs into (t, u)   of exp(alpha(source) + arc)      alpha(0, 0) = 0
//   beta(t, u)  = log sum over arcs out of (t, u) of exp(arc + beta(destination))  beta(T, U) = 0
//   cost        = -beta(0, 0)
//
// With duration d, a blank goes to (t + d, u) if d > 0, and a label to (t + d, u + 1) if t + d < T.
// Plain RNN-T is the case d = 1 for blanks and d = 0 for labels.
//
// Scores reach thousands, where float32 resolves only 1e-4, so they are float64. The exponentials and
// logarithms see only differences of scores and stay in `Real`.
#pragma once

#include "batch.h"

namespace seqtrain::rnnt {

struct Lattice {
  Batch batch;
  int durations[kMaxDurations + 1];  // the spare entry is read, and ignored, by the last unrolled group
  double sigma;
  double delay_penalty;
  Arcs arcs;
  double* alphas;  // (items, T, U + 1) in skewed order; null when only costs are wanted
  double* betas;
};

struct GradientRules {
  Real label_factor;  // 1 + FastEmit's lambda
  bool normalised;    // whether the arcs came through a softmax
};

enum class Sweep { kAlphas, kBetas, kBestSuffixes };

// A ring of diagonals, addressed relative to the current one.
template <typename T>
struct Diagonals {
  T* data;
  int rows, width, current;

  SEQTRAIN_INLINE int row(int offset) const {
    const int unwrapped = current + offset;
    return unwrapped < 0 ? unwrapped + rows : unwrapped >= rows ? unwrapped - rows : unwrapped;
  }
  SEQTRAIN_INLINE int index(int offset, int u) const { return (offset == 0 ? current : row(offset)) * width + u; }
  SEQTRAIN_INLINE T& operator()(int offset, int u) const { return data[index(offset, u)]; }
  SEQTRAIN_INLINE T& operator[](int u) const { return data[index(0, u)]; }
  SEQTRAIN_INLINE void advance(int step) { current = row(step); }
};

// One item's lattice, positioned on a diagonal.
template <bool kTimed>
struct ItemLattice {
  using Scores = Diagonals<double>;
  struct ArcPair {
    double blank, label;
  };

  const Lattice& lattice;
  int item, frames, labels, diagonal;
  Diagonals<TokenArcs> arcs;
  const Real* duration_arcs;

  SEQTRAIN_INLINE ItemLattice(const Lattice& lattice, int item, int diagonal = 0)
      : lattice(lattice),
        item(item),
        frames(lattice.batch.frames_of(item)),
        labels(lattice.batch.labels_of(item)),
        duration_arcs(lattice.arcs.durations + lattice.batch.cell(item, 0, 0)) {
    seek(diagonal);
  }

  SEQTRAIN_INLINE void seek(int target) {
    diagonal = target;
    arcs = view(lattice.arcs.tokens);
  }
  SEQTRAIN_INLINE void advance(int step) {
    diagonal += step;
    arcs.advance(step);
  }

  // This item's part of an array in skewed order, on the current diagonal.
  template <typename T>
  SEQTRAIN_INLINE Diagonals<T> view(T* array) const {
    const Batch& batch = lattice.batch;
    return {array + batch.cell(item, 0, 0), batch.frames, batch.positions, diagonal % greater(batch.frames, 1)};
  }

  SEQTRAIN_INLINE int diagonals() const { return frames == 0 ? 0 : frames + labels; }
  SEQTRAIN_INLINE int first_position() const { return greater(0, diagonal - frames + 1); }
  SEQTRAIN_INLINE int last_position() const { return lesser(labels, diagonal); }
  SEQTRAIN_INLINE double log_likelihood() const {
    return frames == 0 ? -INFINITY : lattice.betas[lattice.batch.cell(item, 0, 0)];
  }

  SEQTRAIN_INLINE const Real& duration_arc(int k, int offset, int u) const {
    return duration_arcs[k * lattice.batch.cells() + arcs.index(offset, u)];
  }
  SEQTRAIN_INLINE double delay_reward(int t) const { return lattice.delay_penalty * (0.5 * (frames - 1) - t); }

  // The score of cell u of the current diagonal, from those of the diagonals already swept.
  template <Sweep kSweep>
  SEQTRAIN_INLINE double score(const Scores& scores, int u) const {
    if (kSweep == Sweep::kAlphas && diagonal == 0) return 0;
    ExpSum<double> total = group_score<kSweep>(scores, u, 0);
    for (int first = kGroup; first < choices(); first += kGroup) total.add(group_score<kSweep>(scores, u, first));
    return kSweep == Sweep::kBestSuffixes && total.sum == total.sum ? total.peak : total.log();
  }

  // Fills the CellGradient of cell u of the current diagonal. An arc's flow is the share of all paths that
  // take it, and is minus the cost's gradient with respect to its log-probability.
  SEQTRAIN_INLINE void gradient(int u, const GradientRules& rules, Real* record) const {
    const double total = log_likelihood();
    if (total == -INFINITY) return clear(record);
    const Scores betas = view(lattice.betas);
    const double before = view(lattice.alphas)[u] - total;
    Real blank_flow = 0, label_flow = 0;
    for (int k = 0; k < choices(); ++k) {
      const ArcPair after = leaving(betas, u, k);
      const Real blank = exponential(Real(before + after.blank)), label = exponential(Real(before + after.label));
      blank_flow += blank;
      label_flow += label;
      if (kTimed) record[CellGradient::kDuration + k] = -(blank + label);
    }
    const Real occupancy = blank_flow + label_flow;
    const TokenArcs token = arcs[u];
    if (occupancy < kNegligible) {
      clear(record);
      record[CellGradient::kShift] = token.shift;
      return;
    }
    label_flow *= rules.label_factor;
    const Real token_flow = rules.normalised ? blank_flow + label_flow : 0;
    const auto through_softmax = [&](Real log_probability, Real flow) {
      return rules.normalised ? flow * std::exp(log_probability) : 0;
    };
    record[CellGradient::kShift] = token.shift;
    record[CellGradient::kWeight] = token_flow * token.inverse_sum;
    record[CellGradient::kBlank] = through_softmax(token.blank, token_flow) - blank_flow;
    record[CellGradient::kLabel] = through_softmax(token.label, token_flow) - label_flow;
    for (int k = 0; kTimed && k < choices(); ++k) {
      record[CellGradient::kDuration + k] += through_softmax(duration_arc(k, 0, u), occupancy);
    }
  }

  SEQTRAIN_INLINE void clear(Real* record) const {
    for (int field = 0; field < CellGradient::kDuration + (kTimed ? choices() : 0); ++field) record[field] = 0;
  }

  // Follows the best suffixes from (0, 0) and writes each label's frame. Ties go to the earlier emission.
  SEQTRAIN_INLINE void trace_best_path(int64_t* label_frames) {
    if (!(log_likelihood() > -INFINITY)) return;
    for (int t = 0, u = 0; u < labels && t < frames;) {
      seek(t + u);
      const Scores suffixes = view(lattice.betas);
      double best = -INFINITY;
      int step = frames;
      bool emits = false;
      for (int k = 0; k < choices(); ++k) {
        const ArcPair after = leaving(suffixes, u, k);
        if (after.label > best) best = after.label, step = label_step(k), emits = true;
        if (after.blank > best) best = after.blank, step = blank_step(k), emits = false;
      }
      if (emits) label_frames[u++] = t;
      t += step;
    }
  }

 private:
  // Durations are taken in unrolled groups, so that a GPU has all of a group's loads in flight at once.
  static constexpr int kGroup = kTimed ? 5 : 1;
  // Far below the rounding error of the cells that paths do visit.
  static constexpr Real kNegligible = sizeof(Real) == 4 ? 0x1p-40 : 0x1p-100;

  SEQTRAIN_INLINE int choices() const { return kTimed ? lattice.batch.durations : 1; }
  SEQTRAIN_INLINE int blank_step(int k) const { return kTimed ? lattice.durations[k] : 1; }
  SEQTRAIN_INLINE int label_step(int k) const { return kTimed ? lattice.durations[k] : 0; }

  // The log-probability of a blank or label arc with the k-th duration, out of a cell that may not exist.
  template <bool kLabel>
  SEQTRAIN_INLINE double weight(bool exists, int k, int offset, int u) const {
    double result = !exists ? -kInfinity : kLabel ? arcs(offset, u).label : arcs(offset, u).blank;
    if (kTimed) result += (exists ? duration_arc(k, offset, u) : 0) - lattice.sigma;
    if (kLabel) result += delay_reward(diagonal + offset - u);
    return result;
  }

  SEQTRAIN_INLINE ArcPair entering(const Scores& alphas, int u, int k) const {
    const int t = diagonal - u, blank_back = blank_step(k), label_back = label_step(k) + 1;
    const bool real = k < choices();
    const bool by_blank = real && blank_back > 0 && t >= blank_back;
    const bool by_label = real && u > 0 && t >= label_step(k);
    return {weight<false>(by_blank, k, -blank_back, u) + (by_blank ? alphas(-blank_back, u) : 0),
            weight<true>(by_label, k, -label_back, u - 1) + (by_label ? alphas(-label_back, u - 1) : 0)};
  }

  SEQTRAIN_INLINE ArcPair leaving(const Scores& betas, int u, int k) const {
    const int remaining = frames - (diagonal - u);
    const bool real = k < choices();
    const bool by_blank = real && blank_step(k) > 0 && blank_step(k) < remaining;
    const bool finishes = real && blank_step(k) == remaining && u == labels;
    const bool by_label = real && u < labels && label_step(k) < remaining;
    return {weight<false>(by_blank || finishes, k, 0, u) + (by_blank ? betas(blank_step(k), u) : 0),
            weight<true>(by_label, k, 0, u) + (by_label ? betas(label_step(k) + 1, u + 1) : 0)};
  }

  template <Sweep kSweep>
  SEQTRAIN_INLINE ExpSum<double> group_score(const Scores& scores, int u, int first) const {
    double terms[2 * kGroup];
    SEQTRAIN_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      const int k = lesser(first + i, kMaxDurations);
      const ArcPair pair = kSweep == Sweep::kAlphas ? entering(scores, u, k) : leaving(scores, u, k);
      terms[2 * i] = pair.blank;
      terms[2 * i + 1] = pair.label;
    }
    return ExpSum<double>::of(terms);
  }
};

}  // namespace seqtrain::rnnt
