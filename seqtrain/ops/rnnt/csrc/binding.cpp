// The transducer ops as Python calls them, put together from stages.h.
#include "autograd.h"
#include "stages.h"

namespace seqtrain::rnnt {
namespace {

Tensor reduce(const Tensor& costs, std::string_view reduction) {
  return reduction == "mean" ? costs.mean() : reduction == "sum" ? costs.sum() : costs;
}

struct LossRule {
  static constexpr auto kName = "rnnt_loss";
  using Options = std::tuple<int64_t, bool, double, bool>;

  static Tensors backward(const Tensor& gradient, const Tensors& saved, const std::vector<bool>&, int64_t blank,
                          bool mean, double clamp, bool in_place) {
    const Tensor &cell_gradients = saved[0], &logits = saved[1];
    // A second pass, or any other node that saved the logits, now raises instead of reading the gradient.
    if (in_place) logits.unsafeGetTensorImpl()->bump_version();
    return {
        logit_gradient(gradient, cell_gradients, logits, Transcripts(saved).slice(2), blank, mean, clamp, in_place)};
  }
};

// Returns the reduced cost and, for a tracer's backward rule, the cell gradients.
std::tuple<Tensor, Tensor> loss(const Tensor& logits, Transcripts transcripts, int64_t blank, double clamp,
                                std::string_view reduction, bool normalise, double fastemit_lambda,
                                double delay_penalty, at::IntArrayRef durations, double sigma, bool differentiate,
                                bool reuse_logits) {
  const auto [item_costs, cell_gradients] =
      costs(logit_arcs(logits, transcripts, blank, durations.size(), normalise), transcripts, logits.size(-1), blank,
            durations, sigma, delay_penalty, fastemit_lambda, normalise, differentiate);
  Tensor result = reduce(item_costs, reduction);
  if (needs_gradient(logits)) {
    result = differentiable<LossRule>(result, logits,
                                      {cell_gradients, logits, transcripts[0], transcripts[1], transcripts[2]},
                                      {blank, reduction == "mean", clamp, reuse_logits});
  }
  return {result, cell_gradients};
}

struct JointLossRule {
  static constexpr auto kName = "rnnt_joint_loss";
  using Options = std::tuple<int64_t, bool, double, bool, bool, double, double>;

  static Tensors backward(const Tensor& gradient, const Tensors& saved, const std::vector<bool>& wanted, int64_t blank,
                          bool relu, double dropout, bool allow_tf32, bool mean, double clamp, double skip_tolerance) {
    const at::TensorList all(saved);
    const auto [d_encoder, d_predictor, d_weight, d_bias] = joint_gradients(
        gradient, all[0], all.slice(1, 3), if_defined(all[4]), if_defined(all[5]), all.slice(6), blank, relu, dropout,
        allow_tf32, mean, clamp, skip_tolerance, wanted[0] || wanted[1], wanted[2] || wanted.back());
    return {d_encoder, d_predictor, d_weight, d_bias};
  }
};

std::tuple<Tensor, Tensor> joint_loss(at::TensorList inputs, const OptionalTensor& bias, const OptionalTensor& seed,
                                      Transcripts transcripts, int64_t blank, bool relu, double dropout, double clamp,
                                      std::string_view reduction, double fastemit_lambda, double delay_penalty,
                                      at::IntArrayRef durations, double sigma, bool differentiate, bool allow_tf32,
                                      double skip_tolerance) {
  const auto [item_costs, cell_gradients] = costs(
      joint_arcs(inputs, bias, seed, transcripts, blank, durations.size(), relu, dropout, allow_tf32), transcripts,
      inputs[2].size(0), blank, durations, sigma, delay_penalty, fastemit_lambda, true, differentiate);
  Tensor result = reduce(item_costs, reduction);
  Tensors leaves = inputs.vec();
  if (bias) leaves.push_back(*bias);
  if (needs_gradient(leaves)) {
    result =
        differentiable<JointLossRule>(result, leaves,
                                      {cell_gradients, inputs[0], inputs[1], inputs[2], bias.value_or(Tensor()),
                                       seed.value_or(Tensor()), transcripts[0], transcripts[1], transcripts[2]},
                                      {blank, relu, dropout, allow_tf32, reduction == "mean", clamp, skip_tolerance});
  }
  return {result, cell_gradients};
}

}  // namespace

SEQTRAIN_LIBRARY(library) {
  library.def("loss", &loss);
  library.def("logit_gradient", &logit_gradient);
  library.def("joint_loss", &joint_loss);
  library.def("joint_gradients", &joint_gradients);
  library.def("logit_arcs", &logit_arcs);
  library.def("joint_arcs", &joint_arcs);
  library.def("skewed_scores", &skewed_scores);
  library.def("best_paths", &best_paths);
}

}  // namespace seqtrain::rnnt
