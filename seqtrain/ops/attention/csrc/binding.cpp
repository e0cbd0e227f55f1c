// Block-sparse attention as Python calls it. Python has checked the shapes and types.
#include "binding.h"

#include "autograd.h"
#include "kernels.h"

namespace seqtrain::attention {
namespace {

// An unfilled tensor that keeps a position's heads together if `tensor` does, so that merging them copies nothing.
Tensor in_order_of(const Tensor& tensor) {
  if (tensor.stride(1) >= tensor.stride(2)) return new_like(tensor);
  const auto size = tensor.sizes();
  const int64_t position = size[1] * size[3];
  Tensor result = new_like(tensor);
  result.unsafeGetTensorImpl()->set_sizes_and_strides(size,
                                                      {greater<int64_t>(size[2], 1) * position, size[3], position, 1});
  return result;
}

// Reads a tensor in place unless its strides leave no choice.
Heads heads_of(Call& call, const Tensor& tensor) {
  const auto size = tensor.sizes(), stride = tensor.strides();
  const int64_t bytes = tensor.element_size();
  const uintptr_t offsets =
      reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) | (stride[0] | stride[1] | stride[2]) * bytes;
  if (stride[3] == 1 && offsets % 16 == 0 && stride[2] * bytes <= INT32_MAX) {
    return {const_cast<void*>(tensor.const_data_ptr()), stride[0], stride[1], int(stride[2])};
  }
  return {const_cast<void*>(call.dense(tensor)), size[1] * size[2] * size[3], size[2] * size[3], int(size[3])};
}

// The tensors of one call, in the order in which they are saved.
enum Saved { kOutput, kLogTotals, kQ, kK, kV, kLengths, kQueryStarts, kKeyStarts, kSteps };

// `rule` is the pattern's kind, size, summary, causal and by_position.
Problem problem_of(Call& call, const Tensors& tensors, at::IntArrayRef rule, double scale, bool allow_tf32) {
  const auto starts = [&](const Tensor& table) {
    return StepStarts{static_cast<const int*>(call.dense(table, at::kInt)), table.size(0) > 1 ? int(table.size(1)) : 0};
  };
  Pattern pattern{Kind(rule[0]), int(rule[1]), int(rule[2]), bool(rule[3]), bool(rule[4])};
  if (pattern.kind == Kind::blocks) {
    pattern.query_starts = starts(tensors[kQueryStarts]);
    pattern.key_starts = starts(tensors[kKeyStarts]);
    pattern.steps = static_cast<const ListedStep*>(call.dense(tensors[kSteps], at::kInt));
  }
  const auto q = tensors[kQ].sizes(), k = tensors[kK].sizes();
  return {.batch = int(q[0]),
          .heads = int(q[1]),
          .key_heads = int(k[1]),
          .queries = int(q[2]),
          .keys = int(k[2]),
          .depth = int(q[3]),
          .pattern = pattern,
          .lengths = tensors[kLengths].defined() ? call.indices(tensors[kLengths]) : Indices{},
          .scale = Real(scale),
          .allow_tf32 = allow_tf32,
          .q = heads_of(call, tensors[kQ]),
          .k = heads_of(call, tensors[kK]),
          .v = heads_of(call, tensors[kV]),
          .output = heads_of(call, tensors[kOutput]),
          .log_totals = const_cast<Real*>(call.reals(tensors[kLogTotals]))};
}

struct AttentionRule {
  static constexpr auto kName = "block_sparse_attention";
  using Options = std::tuple<std::vector<int64_t>, double, bool>;

  static Tensors backward(const Tensor& gradient, const Tensors& saved, const std::vector<bool>&, at::IntArrayRef rule,
                          double scale, bool allow_tf32) {
    Call call(gradient);
    const Tensor dq = in_order_of(saved[kQ]), dk = in_order_of(saved[kK]), dv = in_order_of(saved[kV]);
    differentiate(call, problem_of(call, saved, rule, scale, allow_tf32),
                  {heads_of(call, gradient), heads_of(call, dq), heads_of(call, dk), heads_of(call, dv)});
    return {dq, dk, dv};
  }
};

Tensor or_undefined(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }

std::tuple<Tensor, Tensor> forward(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& lengths,
                                   const OptionalTensor& query_starts, const OptionalTensor& key_starts,
                                   const OptionalTensor& steps, at::IntArrayRef rule, double scale, bool allow_tf32) {
  Call call(q);
  const Tensor output = in_order_of(q), log_totals = q.new_empty(q.sizes().slice(0, 3), kRealType);
  Tensors tensors{output,
                  log_totals,
                  q,
                  k,
                  v,
                  or_undefined(lengths),
                  or_undefined(query_starts),
                  or_undefined(key_starts),
                  or_undefined(steps)};
  attend(call, problem_of(call, tensors, rule, scale, allow_tf32));
  if (!needs_gradient({q, k, v})) return {output, log_totals};
  return {differentiable<AttentionRule>(output, {q, k, v}, std::move(tensors), {rule.vec(), scale, allow_tf32}),
          log_totals};
}

std::tuple<Tensor, Tensor, Tensor> gradients(const Tensor& gradient, const Tensor& output, const Tensor& log_totals,
                                             const Tensor& q, const Tensor& k, const Tensor& v,
                                             const OptionalTensor& lengths, const OptionalTensor& query_starts,
                                             const OptionalTensor& key_starts, const OptionalTensor& steps,
                                             at::IntArrayRef rule, double scale, bool allow_tf32) {
  const Tensors saved{output,
                      log_totals,
                      q,
                      k,
                      v,
                      or_undefined(lengths),
                      or_undefined(query_starts),
                      or_undefined(key_starts),
                      or_undefined(steps)};
  const Tensors results = AttentionRule::backward(gradient, saved, {}, rule, scale, allow_tf32);
  return {results[0], results[1], results[2]};
}

}  // namespace

SEQTRAIN_LIBRARY(library) {
  library.def("attend", &forward);
  library.def("gradients", &gradients);
}

}  // namespace seqtrain::attention
