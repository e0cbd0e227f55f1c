// The joint network of joint.h over a list of cells, a cache-sized chunk at a time: all real cells forward, and
// those whose gradient matters backward. ATen does the matrix products, in Real. Threads share out a chunk's rows,
// except when summing into the encoder's and predictor's gradients, where they own columns and so never collide.
#pragma once

#include <ATen/ops/addmm.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>

#include "logit_kernels.h"

namespace seqtrain::rnnt {
namespace {

struct Cell {
  int item, t, u;
};

at::Tensor wrap(const void* data, at::IntArrayRef sizes) {
  return at::from_blob(const_cast<void*>(data), sizes, c10::CppTypeToScalarType<Scalar>::value);
}

at::Tensor as_reals(const void* data, at::IntArrayRef sizes) {
  return wrap(data, sizes).to(c10::CppTypeToScalarType<Real>::value);
}

// Near zero the quotient cancels, so there it is the series. ATen's tanh is several times slower.
SEQTRAIN_INLINE Vector fast_tanh(const Vector& x) {
  if constexpr (sizeof(Real) == 8) return x.tanh();
  const Vector one(1), square = x * x, decay = flushed_exp(x.abs() * Vector(-2));
  const Vector quotient = ((one - decay) / (one + decay)) | (x & Vector(-0.0));
  const Vector series = x + x * square * (Vector(-1.0 / 3) + square * (Vector(2.0 / 15) - square * Vector(17.0 / 315)));
  return Vector::blendv(quotient, series, square < Vector(0.03));
}

class ChunkedJoint {
 public:
  at::Tensor weight;
  at::Tensor hidden, logits;  // of the current chunk

  ChunkedJoint(const Batch& batch, const Joint& joint, std::vector<Cell> cells)
      : weight(as_reals(joint.weight, {batch.columns(), joint.hidden})),
        batch_(batch),
        joint_(joint),
        cells_(std::move(cells)),
        keys_(joint.seed),
        encoder_(as_reals(joint.encoder, {batch.items / batch.hypotheses, batch.frames, joint.hidden})),
        predictor_(as_reals(joint.predictor, {batch.items, batch.positions, joint.hidden})),
        bias_(joint.bias ? as_reals(joint.bias, {batch.columns()}) : weight.new_zeros({batch.columns()})) {
    for (int pair = 0; joint.seed && pair < ceil_div(joint.hidden, 2); ++pair) pair_keys_.push_back(keys_.pair(pair));
  }

  // Fills `hidden` and `logits` for each chunk, calls per_row(cell, its logits) and then per_chunk(cells, count).
  template <typename PerRow, typename PerChunk>
  void run(PerRow per_row, PerChunk per_chunk) {
    const int64_t columns = batch_.columns(), width = joint_.hidden, total = cells_.size();
    const int64_t capacity = lesser(total, greater<int64_t>(512, kChunkValues / (columns + width)));
    const at::Tensor all_hidden = weight.new_empty({capacity, width}),
                     all_logits = weight.new_empty({capacity, columns});
    Real *hidden_rows = all_hidden.data_ptr<Real>(), *logit_rows = all_logits.data_ptr<Real>();
    for (int64_t first = 0; first < total; first += capacity) {
      const int64_t count = lesser(capacity, total - first);
      const Cell* cells = cells_.data() + first;
      hidden = all_hidden.narrow(0, 0, count);
      logits = all_logits.narrow(0, 0, count);
      at::parallel_for(0, count, rows_per_thread(width), [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) activate(cells[row], hidden_rows + row * width);
      });
      at::addmm_out(logits, bias_, hidden, weight.t());
      at::parallel_for(0, count, rows_per_thread(columns), [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) per_row(cells[row], logit_rows + row * columns);
      });
      per_chunk(cells, count);
    }
  }

  int64_t encoder_row(Cell cell) const {
    return (int64_t(cell.item / batch_.hypotheses) * batch_.frames + cell.t) * joint_.hidden;
  }
  int64_t predictor_row(Cell cell) const { return (int64_t(cell.item) * batch_.positions + cell.u) * joint_.hidden; }

  // Applies the cell's mask and scale to units [begin, end) of a row; `begin` is even.
  void drop(Cell cell, Real* row, int begin, int end) const {
    if (!joint_.seed) return;
    const uint32_t key = keys_.frame(cell.item, cell.t) ^ keys_.position(cell.item, cell.u), below = joint_.drop_below;
    const Real scale = joint_.keep_scale;
    const auto factor = [&](int pair, int unit) {
      return Real(int(DropoutKeys::keeps(key, pair_keys_[pair], unit, below))) * scale;
    };
    for (int pair = begin / 2; pair < end / 2; ++pair) {
      row[2 * pair] *= factor(pair, 0);
      row[2 * pair + 1] *= factor(pair, 1);
    }
    if (end % 2) row[end - 1] *= factor(end / 2, 0);
  }

 private:
  static constexpr int64_t kChunkValues = 1 << 21;

  void activate(Cell cell, Real* row) const {
    const Real* encoder = static_cast<const Real*>(encoder_.const_data_ptr()) + encoder_row(cell);
    const Real* predictor = static_cast<const Real*>(predictor_.const_data_ptr()) + predictor_row(cell);
    for_each_vector(joint_.hidden, [&](int offset, int count) {
      const Vector sum = Vector::loadu(encoder + offset, count) + Vector::loadu(predictor + offset, count);
      (joint_.relu ? at::vec::clamp_min(sum, Vector(0)) : fast_tanh(sum)).store(row + offset, count);
    });
    drop(cell, row, 0, joint_.hidden);
  }

  const Batch& batch_;
  const Joint& joint_;
  std::vector<Cell> cells_;
  DropoutKeys keys_;
  std::vector<uint32_t> pair_keys_;
  at::Tensor encoder_, predictor_, bias_;
};

template <typename Visit>
void for_each_cell(const Batch& batch, int item, Visit visit) {
  const int frames = batch.frames_of(item), labels = batch.labels_of(item);
  for (int t = 0; t < frames; ++t) {
    for (int u = 0; u <= labels; ++u) visit(Cell{item, t, u});
  }
}

std::vector<Cell> cells_that_matter(const Batch& batch, const Upstream& upstream, Real tolerance) {
  const auto mass = [&](Cell cell) { return gradient_mass(batch, upstream, batch.cell(cell.item, cell.t, cell.u)); };
  std::vector<Cell> cells;
  for (int item = 0; item < batch.items; ++item) {
    double total = 0;
    for_each_cell(batch, item, [&](Cell cell) { total += upstream.bounded(mass(cell)); });
    const Real negligible = negligible_mass(batch, item, Real(total), tolerance);
    for_each_cell(batch, item, [&](Cell cell) {
      if (!(mass(cell) <= negligible)) cells.push_back(cell);
    });
  }
  return cells;
}

// Takes `d_hidden` back through the dropout and the activation, and adds it to each cell's frame and position.
void scatter_hidden_gradient(const ChunkedJoint& chunk, const Joint& joint, const Cell* cells, int64_t count,
                             Real* d_hidden, Real* d_encoder, Real* d_predictor) {
  constexpr int kSlice = 64;
  const Real* hidden = chunk.hidden.const_data_ptr<Real>();
  const Vector unscale(1 / joint.keep_scale), zero(0), one(1);
  at::parallel_for(
      0, ceil_div(joint.hidden, kSlice), rows_per_thread(count * kSlice), [&](int64_t first, int64_t last) {
        const int begin = int(first) * kSlice, end = lesser(int(last) * kSlice, joint.hidden);
        for (int64_t row = 0; row < count; ++row) {
          Real* incoming = d_hidden + row * joint.hidden;
          Real* sums[] = {d_encoder + chunk.encoder_row(cells[row]), d_predictor + chunk.predictor_row(cells[row])};
          chunk.drop(cells[row], incoming, begin, end);
          for_each_vector(end - begin, [&](int offset, int lanes) {
            const int unit = begin + offset;
            const Vector output = Vector::loadu(hidden + row * joint.hidden + unit, lanes) * unscale;
            const Vector slope = joint.relu ? (output > zero) & one : one - output * output;
            const Vector term = Vector::loadu(incoming + unit, lanes) * slope;
            for (Real* sum : sums) (Vector::loadu(sum + unit, lanes) + term).store(sum + unit, lanes);
          });
        }
      });
}

}  // namespace

void score_joint(Context&, const Batch& batch, const Joint& joint, Arcs arcs) {
  std::vector<Cell> cells;
  for (int item = 0; item < batch.items; ++item) for_each_cell(batch, item, [&](Cell cell) { cells.push_back(cell); });
  ChunkedJoint(batch, joint, std::move(cells))
      .run([&](Cell cell, Real* logits) { score_row(batch, cell.item, cell.t, cell.u, logits, true, arcs); },
           [](const Cell*, int64_t) {});
}

void compute_joint_gradients(Context&, const Batch& batch, const Upstream& upstream, const Joint& joint,
                             Real skip_tolerance, JointGradients gradients) {
  ChunkedJoint chunk(batch, joint, cells_that_matter(batch, upstream, skip_tolerance));
  const auto sum_for = [&](void* wanted, int64_t rows, int64_t columns) {
    return chunk.weight.new_zeros({wanted ? rows : 0, columns});
  };
  at::Tensor d_encoder = sum_for(gradients.encoder, batch.items / batch.hypotheses * batch.frames, joint.hidden);
  at::Tensor d_predictor = sum_for(gradients.predictor, batch.items * batch.positions, joint.hidden);
  at::Tensor d_weight = sum_for(gradients.weight, batch.columns(), joint.hidden);
  at::Tensor d_bias = sum_for(gradients.bias, 1, batch.columns());
  at::Tensor d_hidden = chunk.weight.new_empty({0});
  chunk.run(
      [&](Cell cell, Real* logits) { differentiate_row(batch, upstream, cell.item, cell.t, cell.u, logits, logits); },
      [&](const Cell* cells, int64_t count) {
        const at::Tensor& d_logits = chunk.logits;
        if (gradients.weight) {
          d_weight.addmm_(d_logits.t(), chunk.hidden);
          d_bias.add_(d_logits.sum(0));
        }
        if (gradients.encoder) {
          d_hidden.resize_(chunk.hidden.sizes());
          at::mm_out(d_hidden, d_logits, chunk.weight);
          scatter_hidden_gradient(chunk, joint, cells, count, d_hidden.data_ptr<Real>(), d_encoder.data_ptr<Real>(),
                                  d_predictor.data_ptr<Real>());
        }
      });
  const auto deliver = [](void* destination, const at::Tensor& sum) {
    if (destination) wrap(destination, sum.sizes()).copy_(sum);
  };
  deliver(gradients.encoder, d_encoder);
  deliver(gradients.predictor, d_predictor);
  deliver(gradients.weight, d_weight);
  deliver(gradients.bias, d_bias);
}

}  // namespace seqtrain::rnnt
