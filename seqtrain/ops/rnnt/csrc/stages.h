// The stages of batch.h on tensors: each allocates its outputs and hands its kernel plain structs. Python has checked
// the shapes.
#pragma once

#include "binding.h"
#include "kernels.h"

namespace seqtrain::rnnt {
namespace {

// (targets, logit_lengths, target_lengths)
using Transcripts = at::TensorList;

Batch describe(Call& call, Transcripts transcripts, int64_t frames, int64_t columns, int64_t durations, int64_t blank) {
  const Tensor &targets = transcripts[0], &frame_lengths = transcripts[1], &target_lengths = transcripts[2];
  const int64_t items = target_lengths.numel(), positions = targets.size(-1) + 1;
  TORCH_CHECK_VALUE(frames * positions <= INT32_MAX / 2 && items * greater(frames, positions) <= INT32_MAX / 2,
                    "a lattice of ", items, " x ", frames, " x ", positions, " cells is too large");
  return {int(items),
          int(items == 0 ? 1 : items / frame_lengths.numel()),
          int(frames),
          int(positions),
          int(columns - durations),
          int(durations),
          int(blank),
          call.indices(targets),
          call.indices(frame_lengths),
          call.indices(target_lengths)};
}

// One tensor holds both arrays of Arcs, and carries T to the next stage in its shape.
constexpr int kTokenFields = sizeof(TokenArcs) / sizeof(Real);

Tensor new_arcs(const Tensor& like, const Batch& batch) {
  return like.new_empty({kTokenFields + batch.durations, batch.items, batch.frames, batch.positions}, kRealType);
}

Arcs view_arcs(const Tensor& arcs, const Batch& batch) {
  Real* data = arcs.data_ptr<Real>();
  return {reinterpret_cast<TokenArcs*>(data), data + kTokenFields * batch.cells()};
}

Lattice describe_lattice(Call& call, const Tensor& arcs, Transcripts transcripts, int64_t columns, int64_t blank,
                         at::IntArrayRef durations, double sigma, double delay_penalty) {
  TORCH_CHECK_VALUE(durations.size() <= kMaxDurations, "durations has ", durations.size(), " entries, but at most ",
                    kMaxDurations, " are supported");
  Lattice lattice{describe(call, transcripts, arcs.size(2), columns, durations.size(), blank)};
  // No arc longer than the lattice fits, so the cap changes nothing and keeps offsets small.
  for (size_t k = 0; k < durations.size(); ++k) lattice.durations[k] = int(lesser(durations[k], arcs.size(2) + 1));
  lattice.sigma = sigma;
  lattice.delay_penalty = delay_penalty;
  lattice.arcs = view_arcs(arcs, lattice.batch);
  return lattice;
}

// (encoder, predictor, weight)
Joint describe_joint(Call& call, at::TensorList inputs, const OptionalTensor& bias, const OptionalTensor& seed,
                     bool relu, double dropout, bool allow_tf32) {
  return {call.dense(inputs[0]),
          call.dense(inputs[1]),
          call.dense(inputs[2]),
          bias ? call.dense(*bias) : nullptr,
          int(inputs[2].size(1)),
          relu,
          allow_tf32,
          seed ? static_cast<const int64_t*>(call.dense(*seed, at::kLong)) : nullptr,
          uint32_t(dropout * DropoutKeys::kRange + 0.5),
          Real(1 / (1 - dropout))};
}

Upstream describe_upstream(Call& call, const Batch& batch, const Tensor& gradient, const Tensor& cell_gradients,
                           bool mean, double clamp) {
  return {call.reals(cell_gradients), call.reals(gradient), gradient.dim() == 0 ? 0 : 1,
          Real(mean ? 1.0 / batch.items : 1.0), clamp > 0 ? Real(clamp) : kInfinity};
}

Tensor logit_arcs(const Tensor& logits, Transcripts transcripts, int64_t blank, int64_t durations, bool normalise) {
  Call call(logits);
  const Batch batch = describe(call, transcripts, logits.size(-3), logits.size(-1), durations, blank);
  Tensor arcs = new_arcs(logits, batch);
  if (batch.cells() > 0) score_logits(call, batch, call.dense(logits), normalise, view_arcs(arcs, batch));
  return arcs;
}

Tensor joint_arcs(at::TensorList inputs, const OptionalTensor& bias, const OptionalTensor& seed,
                  Transcripts transcripts, int64_t blank, int64_t durations, bool relu, double dropout,
                  bool allow_tf32) {
  Call call(inputs[0]);
  const Batch batch = describe(call, transcripts, inputs[0].size(1), inputs[2].size(0), durations, blank);
  const Joint joint = describe_joint(call, inputs, bias, seed, relu, dropout, allow_tf32);
  Tensor arcs = new_arcs(inputs[0], batch);
  if (batch.cells() > 0) score_joint(call, batch, joint, view_arcs(arcs, batch));
  return arcs;
}

// Returns the costs and the cell gradients, which are empty unless `differentiate` is set.
std::tuple<Tensor, Tensor> costs(const Tensor& arcs, Transcripts transcripts, int64_t columns, int64_t blank,
                                 at::IntArrayRef durations, double sigma, double delay_penalty, double fastemit_lambda,
                                 bool normalised, bool differentiate) {
  Call call(arcs);
  Lattice lattice = describe_lattice(call, arcs, transcripts, columns, blank, durations, sigma, delay_penalty);
  const Batch& batch = lattice.batch;
  lattice.alphas = differentiate ? call.scratch<double>(batch.cells()) : nullptr;
  lattice.betas = call.scratch<double>(batch.cells());
  Tensor result = arcs.new_empty(transcripts[2].sizes());
  Tensor cell_gradients =
      arcs.new_empty({differentiate ? batch.items : 0, batch.frames, batch.positions, CellGradient::size(batch)});
  sweep(call, lattice, result.data_ptr<Real>());
  if (cell_gradients.numel() > 0) {
    compute_cell_gradients(call, lattice, {Real(1 + fastemit_lambda), normalised}, cell_gradients.data_ptr<Real>());
  }
  return {result, cell_gradients};
}

// Alphas and betas as (2, items, T, U + 1), in skewed order.
Tensor skewed_scores(const Tensor& arcs, Transcripts transcripts, int64_t columns, int64_t blank,
                     at::IntArrayRef durations, double sigma) {
  Call call(arcs);
  Lattice lattice = describe_lattice(call, arcs, transcripts, columns, blank, durations, sigma, 0);
  const Batch& batch = lattice.batch;
  Tensor scores = arcs.new_full({2, batch.items, batch.frames, batch.positions}, -INFINITY, at::kDouble);
  lattice.alphas = scores.data_ptr<double>();
  lattice.betas = lattice.alphas + batch.cells();
  sweep(call, lattice, call.scratch<Real>(batch.items));
  return scores;
}

Tensor best_paths(const Tensor& arcs, Transcripts transcripts, int64_t columns, int64_t blank,
                  at::IntArrayRef durations, double sigma) {
  Call call(arcs);
  Lattice lattice = describe_lattice(call, arcs, transcripts, columns, blank, durations, sigma, 0);
  lattice.betas = call.scratch<double>(lattice.batch.cells());
  Tensor label_frames = arcs.new_full(transcripts[0].sizes(), -1, at::kLong);
  find_best_paths(call, lattice, label_frames.data_ptr<int64_t>());
  return label_frames;
}

Tensor logit_gradient(const Tensor& gradient, const Tensor& cell_gradients, const Tensor& logits,
                      Transcripts transcripts, int64_t blank, bool mean, double clamp, bool in_place) {
  Call call(logits);
  const int64_t durations = cell_gradients.size(-1) - CellGradient::kDuration;
  const Batch batch = describe(call, transcripts, logits.size(-3), logits.size(-1), durations, blank);
  TORCH_CHECK(!in_place || logits.is_contiguous(), "only contiguous logits can be overwritten");
  Tensor result = in_place ? logits.detach() : new_like(logits);
  if (batch.cells() > 0) {
    compute_logit_gradient(call, batch, describe_upstream(call, batch, gradient, cell_gradients, mean, clamp),
                           in_place ? logits.const_data_ptr() : call.dense(logits), result.data_ptr());
  }
  return result;
}

// Gradients of the encoder and predictor, and of the weight and bias. A pair that is not wanted is empty.
std::tuple<Tensor, Tensor, Tensor, Tensor> joint_gradients(const Tensor& gradient, const Tensor& cell_gradients,
                                                           at::TensorList inputs, const OptionalTensor& bias,
                                                           const OptionalTensor& seed, Transcripts transcripts,
                                                           int64_t blank, bool relu, double dropout, bool allow_tf32,
                                                           bool mean, double clamp, double skip_tolerance,
                                                           bool for_inputs, bool for_parameters) {
  const Tensor& weight = inputs[2];
  Call call(weight);
  const int64_t durations = cell_gradients.size(-1) - CellGradient::kDuration;
  const Batch batch = describe(call, transcripts, inputs[0].size(1), weight.size(0), durations, blank);
  const auto allocate = [&](bool wanted, at::IntArrayRef sizes) {
    if (!wanted) return weight.new_empty({0});
    return batch.cells() > 0 ? weight.new_empty(sizes) : weight.new_zeros(sizes);
  };
  Tensor d_encoder = allocate(for_inputs, inputs[0].sizes()), d_predictor = allocate(for_inputs, inputs[1].sizes());
  Tensor d_weight = allocate(for_parameters, weight.sizes()), d_bias = allocate(for_parameters, {weight.size(0)});
  if (batch.cells() > 0) {
    compute_joint_gradients(call, batch, describe_upstream(call, batch, gradient, cell_gradients, mean, clamp),
                            describe_joint(call, inputs, bias, seed, relu, dropout, allow_tf32), Real(skip_tolerance),
                            {d_encoder.data_ptr(), d_predictor.data_ptr(), d_weight.data_ptr(), d_bias.data_ptr()});
  }
  return {d_encoder, d_predictor, d_weight, d_bias};
}

}  // namespace
}  // namespace seqtrain::rnnt
