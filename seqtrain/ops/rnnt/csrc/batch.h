// The sizes, transcripts and per-cell records that every transducer kernel shares.
//
// A cell (t, u) is frame t after u labels. An item is one hypothesis of one utterance. The loss runs in
// three stages that meet only in the two per-cell records below:
//
//   logits or joint  --Arcs-->  lattice  --CellGradient-->  gradient of the logits or of the joint's inputs
#pragma once

#include "portable.h"

namespace seqtrain::rnnt {

constexpr int kMaxDurations = 16;

struct Batch {
  int items;
  int hypotheses;  // consecutive items that share an utterance
  int frames;      // T, with padding
  int positions;   // U + 1, with padding
  int tokens;      // columns of the token softmax; the duration columns follow them
  int durations;   // 0 for plain RNN-T
  int blank;
  Indices targets;
  Indices frame_lengths;
  Indices target_lengths;

  SEQTRAIN_INLINE int columns() const { return tokens + durations; }
  SEQTRAIN_INLINE int item_cells() const { return frames * positions; }
  SEQTRAIN_INLINE int64_t cells() const { return int64_t(items) * item_cells(); }
  SEQTRAIN_INLINE int64_t cell(int item, int t, int u) const { return (int64_t(item) * frames + t) * positions + u; }

  // Bad values are made harmless here and reported once, by the sweep.
  SEQTRAIN_INLINE int frames_of(int item) const {
    return int(clamped<int64_t>(frame_lengths[item / hypotheses], 0, frames));
  }
  SEQTRAIN_INLINE int labels_of(int item) const {
    return int(clamped<int64_t>(target_lengths[item], 0, positions - 1));
  }
  SEQTRAIN_INLINE int64_t target(int item, int u) const { return targets[int64_t(item) * (positions - 1) + u]; }

  // The column of the label that leaves position u, or -1 if there is none.
  SEQTRAIN_INLINE int label_at(int item, int u) const {
    if (u >= labels_of(item)) return -1;
    const int64_t label = target(item, u);
    return 0 <= label && label < tokens ? int(label) : -1;
  }

  // The lattice is swept by diagonals, so its arrays hold diagonal t + u in row (t + u) mod T.
  SEQTRAIN_INLINE int64_t skewed_cell(int item, int t, int u) const { return cell(item, (t + u) % frames, u); }
};

// A cell's token softmax is exp(logit - shift) * inverse_sum; the other two are log-probabilities.
struct alignas(16) TokenArcs {
  Real shift, inverse_sum, blank, label;
};

// Arrays of (items, T, U + 1) in skewed order. Padding is never written or read.
struct Arcs {
  TokenArcs* tokens;
  Real* durations;  // an array of log-probabilities for each

  // Records a cell from its token softmax and `logit(column)`, which is asked for the blank, label and durations.
  // Without `normalise`, the logits are taken to be log-probabilities already.
  template <typename Logit>
  SEQTRAIN_INLINE void store(const Batch& batch, int item, int t, int u, int label, const ExpSum<Real>& softmax,
                             bool normalise, Logit logit) const {
    const int64_t cell = batch.skewed_cell(item, t, u);
    const Normaliser token(softmax, normalise);
    tokens[cell] = {token.shift, softmax.sum == 0 ? 0 : 1 / softmax.sum, token(logit(batch.blank)),
                    label < 0 ? -kInfinity : token(logit(label))};
    if (batch.durations == 0) return;
    ExpSum<Real> timing;
    for (int k = 0; k < batch.durations; ++k) timing.add({logit(batch.tokens + k), 1});
    const Normaliser duration(timing, normalise);
    for (int k = 0; k < batch.durations; ++k) durations[k * batch.cells() + cell] = duration(logit(batch.tokens + k));
  }

 private:
  // Subtracts in two steps, which keeps full precision for large logits. A fully masked row stays -inf.
  struct Normaliser {
    Real shift, log_sum;
    SEQTRAIN_INLINE Normaliser(const ExpSum<Real>& total, bool active)
        : shift(active ? total.shift() : 0), log_sum(active && total.sum != 0 ? std::log(total.sum) : 0) {}
    SEQTRAIN_INLINE Real operator()(Real logit) const { return (logit - shift) - log_sum; }
  };
};

// Fields of an (items, T, U + 1, kDuration + durations) array. The gradient of an item's cost at a token
// column is weight * exp(logit - shift), except at the blank and the label, which are given outright as the
// durations are. Padding holds zeros.
struct CellGradient {
  enum Field { kShift, kWeight, kBlank, kLabel, kDuration };
  SEQTRAIN_INLINE static int size(const Batch& batch) { return kDuration + batch.durations; }
};

// What the backward pass starts from.
struct Upstream {
  const Real* cell_gradients;
  const Real* gradient;  // of each item's cost, or one for all when `stride` is 0
  int stride;
  Real factor;  // 1 / items under a mean
  Real clamp;   // bounds each logit's gradient before it is scaled; infinity for none

  SEQTRAIN_INLINE Real scale(int item) const { return gradient[item * stride] * factor; }
  SEQTRAIN_INLINE Real bounded(Real value) const { return clamped(value, -clamp, clamp); }
  SEQTRAIN_INLINE const Real* record(const Batch& batch, int64_t cell) const {
    return cell_gradients + cell * CellGradient::size(batch);
  }

  // Overwrites the columns of one row that its record gives outright.
  template <typename Scalar>
  SEQTRAIN_INLINE void write_given_columns(const Batch& batch, const Real* record, int label, Real scale,
                                           Scalar* row) const {
    row[batch.blank] = Scalar(scale * bounded(record[CellGradient::kBlank]));
    if (label >= 0) row[label] = Scalar(scale * bounded(record[CellGradient::kLabel]));
    for (int k = 0; k < batch.durations; ++k) {
      row[batch.tokens + k] = Scalar(scale * bounded(record[CellGradient::kDuration + k]));
    }
  }
};

}  // namespace seqtrain::rnnt
