// Rows of logits to arcs, and cell gradients back to rows: gradient = weight * exp(logit - shift).
// Threads share out the frames and vectorise along the vocabulary.
#pragma once

#include "../kernels.h"
#include "cpu/rows.h"

namespace seqtrain::rnnt {
namespace {

inline void score_row(const Batch& batch, int item, int t, int u, const Real* logits, bool normalise, Arcs arcs) {
  const ExpSum<Real> tokens = normalise ? exp_sum(logits, batch.tokens) : ExpSum<Real>();
  arcs.store(batch, item, t, u, batch.label_at(item, u), tokens, normalise, [&](int column) { return logits[column]; });
}

// `gradient` may be `logits`.
inline void differentiate_row(const Batch& batch, const Upstream& upstream, int item, int t, int u, const Real* logits,
                              Real* gradient) {
  const Real* record = upstream.record(batch, batch.cell(item, t, u));
  const Real scale = upstream.scale(item);
  const Vector shift(record[CellGradient::kShift]), weight(record[CellGradient::kWeight]), clamp(upstream.clamp);
  for_each_vector(batch.tokens, [&](int offset, int count) {
    const Vector value = weight * flushed_exp(load_padded(logits + offset, count, -kInfinity) - shift);
    (at::vec::clamp_max(value, clamp) * Vector(scale)).store(gradient + offset, count);
  });
  upstream.write_given_columns(batch, record, batch.label_at(item, u), scale, gradient);
}

// Calls body(item, t, buffer) for every frame.
template <typename Body>
void for_each_frame(const Batch& batch, Body body) {
  const int run = int(lesser<int64_t>(rows_per_thread(int64_t(batch.positions) * batch.columns()), batch.frames));
  const int runs = ceil_div(batch.frames, run);
  take_in_turn(int64_t(batch.items) * runs, batch.cells() * batch.columns(), [&](int64_t task) {
    RowBuffer buffer(batch.columns());
    const int first = int(task % runs) * run;
    for (int t = first; t < lesser(first + run, batch.frames); ++t) body(int(task / runs), t, buffer);
  });
}

}  // namespace

void score_logits(Context&, const Batch& batch, const void* logits, bool normalise, Arcs arcs) {
  for_each_frame(batch, [&](int item, int t, RowBuffer& buffer) {
    if (t >= batch.frames_of(item)) return;
    for (int u = 0, labels = batch.labels_of(item); u <= labels; ++u) {
      const Scalar* row = static_cast<const Scalar*>(logits) + batch.cell(item, t, u) * batch.columns();
      score_row(batch, item, t, u, buffer.read(row), normalise, arcs);
    }
  });
}

void compute_logit_gradient(Context&, const Batch& batch, const Upstream& upstream, const void* logits,
                            void* gradient) {
  for_each_frame(batch, [&](int item, int t, RowBuffer& buffer) {
    const int positions = t < batch.frames_of(item) ? batch.labels_of(item) + 1 : 0;
    for (int u = 0; u < batch.positions; ++u) {
      const int64_t cell = batch.cell(item, t, u);
      const Real* record = upstream.record(batch, cell);
      Scalar* row = static_cast<Scalar*>(gradient) + cell * batch.columns();
      if (record[CellGradient::kWeight] != 0) {
        const Real* values = buffer.read(static_cast<const Scalar*>(logits) + cell * batch.columns());
        buffer.write(row, [&](Real* result) { differentiate_row(batch, upstream, item, t, u, values, result); });
        continue;
      }
      std::fill_n(row, batch.columns(), Scalar(0));
      if (u < positions)
        upstream.write_given_columns(batch, record, batch.label_at(item, u), upstream.scale(item), row);
    }
  });
}

}  // namespace seqtrain::rnnt
