// The monotonic ops as Python calls them. Python has checked the shapes.
#include "binding.h"

#include "autograd.h"
#include "kernels.h"

namespace seqtrain::monotonic {
namespace {

Shape describe(Call& call, const Tensor& tensor, const OptionalTensor& lengths) {
  const int64_t heads = tensor.dim() == 4 ? tensor.size(1) : 1, targets = tensor.size(-2), sources = tensor.size(-1);
  TORCH_CHECK_VALUE(greater(heads, greater(targets, sources)) <= INT32_MAX / 2, "the shape ", tensor.sizes(),
                    " has a dimension that is too long");
  return {tensor.size(0) * heads, int(heads), int(targets), int(sources), lengths ? call.indices(*lengths) : Indices{}};
}

Tensor alignment_gradient(const Tensor& gradient, const Tensor& p, const Tensor& alpha, const OptionalTensor& lengths,
                          bool preserve_mass) {
  Call call(p);
  Tensor d_p = new_like(p);
  if (p.numel() == 0) return d_p;
  differentiate_alignment(call, describe(call, p, lengths), preserve_mass, call.dense(p), call.dense(alpha),
                          call.dense(gradient), d_p.data_ptr());
  return d_p;
}

struct AlignmentRule {
  static constexpr auto kName = "monotonic_alignment";
  using Options = std::tuple<bool>;

  static Tensors backward(const Tensor& gradient, const Tensors& saved, const std::vector<bool>&, bool preserve_mass) {
    return {alignment_gradient(gradient, saved[0], saved[1], if_defined(saved[2]), preserve_mass)};
  }
};

Tensor alignment(const Tensor& p, const OptionalTensor& lengths, bool preserve_mass) {
  Call call(p);
  Tensor alpha = new_like(p);
  if (p.numel() > 0) align(call, describe(call, p, lengths), preserve_mass, call.dense(p), alpha.data_ptr());
  if (!needs_gradient(p)) return alpha;
  return differentiable<AlignmentRule>(alpha, p, {p, alpha, lengths.value_or(Tensor())}, {preserve_mass});
}

using ChunkSize = std::optional<int64_t>;

// Returns (d_alpha, d_energy) given a gradient, and (undefined, beta) without.
std::tuple<Tensor, Tensor> attend(const OptionalTensor& gradient, const Tensor& alpha, const Tensor& energy,
                                  const OptionalTensor& lengths, ChunkSize chunk_size) {
  Call call(alpha);
  Tensor result = new_like(alpha), d_alpha = gradient ? new_like(alpha) : Tensor();
  if (alpha.numel() == 0) return {d_alpha, result};
  const Shape shape = describe(call, alpha, lengths);
  const Attention attention{call.dense(alpha), call.dense(energy), gradient ? call.dense(*gradient) : nullptr,
                            result.data_ptr(), gradient ? d_alpha.data_ptr() : nullptr};
  if (chunk_size && *chunk_size < shape.sources) {
    attend_in_chunks(call, shape, int(*chunk_size), attention);
  } else {
    attend_with_lookback(call, shape, attention);
  }
  return {d_alpha, result};
}

struct SoftAttentionRule {
  static constexpr auto kName = "monotonic_soft_attention";
  using Options = std::tuple<ChunkSize>;

  static Tensors backward(const Tensor& gradient, const Tensors& saved, const std::vector<bool>&,
                          ChunkSize chunk_size) {
    const auto [d_alpha, d_energy] = attend(gradient, saved[0], saved[1], if_defined(saved[2]), chunk_size);
    return {d_alpha, d_energy};
  }
};

Tensor soft_attention(const Tensor& alpha, const Tensor& energy, const OptionalTensor& lengths, ChunkSize chunk_size) {
  Tensor beta = std::get<1>(attend(std::nullopt, alpha, energy, lengths, chunk_size));
  if (!needs_gradient({alpha, energy})) return beta;
  return differentiable<SoftAttentionRule>(beta, {alpha, energy}, {alpha, energy, lengths.value_or(Tensor())},
                                           {chunk_size});
}

}  // namespace

SEQTRAIN_LIBRARY(library) {
  library.def("alignment", &alignment);
  library.def("alignment_gradient", &alignment_gradient);
  library.def("soft_attention", &soft_attention);
  library.def("soft_attention_gradients", &attend);
}

}  // namespace seqtrain::monotonic
