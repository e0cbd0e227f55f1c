// The block-sparse linear op as Python calls it. Python has checked the shapes and types.
#include "binding.h"

#include <ATen/TensorUtils.h>

#include "autograd.h"
#include "kernels.h"

namespace seqtrain::block_sparse {
namespace {

constexpr int64_t kMostTokens = (int64_t(1) << 31) - 1024;

bool is_aligned(const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0; }

// A (..., width) tensor as the kernels take it, which is a copy only if its strides leave no choice.
struct Matrix {
  Tensor owner;
  Features features;

  explicit Matrix(const Tensor& tensor) : owner(tensor) {
    const int64_t width = tensor.size(-1), tokens = tensor.numel() / width;
    TORCH_CHECK_VALUE(tokens <= kMostTokens, "a block-sparse layer takes at most ", kMostTokens, " tokens, got ",
                      tokens);
    features = {.tokens = tokens, .width = int(width), .stride = width, .first = false};
    if (!is_aligned(tensor) || !(tensor.is_contiguous() || adopt_strides())) {
      owner = tensor.detach().clone(at::MemoryFormat::Contiguous);
    }
    features.data = owner.const_data_ptr();
  }

 private:
  bool adopt_strides() {
    const at::DimVector shape{features.tokens, features.width};
    const auto strides = at::detail::computeStride(owner.sizes(), owner.strides(), shape);
    if (!strides) return false;
    const bool first = (*strides)[1] != 1;
    const int64_t stride = (*strides)[first], length = shape[!first];
    if ((*strides)[!first] != 1 || stride % 8 != 0 || length % 8 != 0 || stride < length) return false;
    features.stride = stride;
    features.first = first;
    return true;
  }
};

// One call's view of a layout. `blocks` is any tensor of the weight's shape.
class Layer {
 public:
  Layer(const Tensor& blocks, const Tensor& counts, const Tensor& tiles, bool allow_tf32)
      : call_(blocks),
        layout_{table<int>(counts), int(counts.size(0) - 1), int(counts.size(1) - 1), int(blocks.size(1)),
                int(blocks.size(0))},
        tiles_(tiles),
        allow_tf32_(allow_tf32) {}

  Tensor product(const Matrix& input, const Tensor& weight, const Tensor& gate, const Tensor& bias, bool transposed) {
    Product job{layout_,
                transposed,
                input.features,
                call_.dense(weight),
                reals_or_null(gate),
                bias.defined() ? call_.dense(bias) : nullptr,
                nullptr,
                allow_tf32_};
    at::DimVector shape(input.owner.sizes());
    shape.back() = job.output_blocks() * layout_.size;
    Tensor output = new_shaped(input.owner, shape);
    job.output = output.data_ptr();
    if (input.features.tokens > 0) multiply(call_, job);
    return output;
  }

  // `result` holds Scalars or Reals.
  void sum_pairs(const Tensor& result, std::vector<Pair> pairs, const Tensor& gate, Real scale, bool accumulate) {
    if (layout_.blocks == 0) return;
    const std::vector<std::span<const Pair>> batches = into_batches(pairs);
    if (batches.empty()) {
      if (!accumulate) result.zero_();
      return;
    }
    // A sum that takes several calls is rounded only at its end.
    const bool direct =
        result.is_contiguous() && is_aligned(result) && (batches.size() == 1 || result.scalar_type() == kRealType);
    const Tensor sums = direct ? result : result.new_empty(result.sizes(), kRealType);
    WeightGradient job{
        layout_,         table<GradientTile>(tiles_),     int(tiles_.size(0)),  reals_or_null(gate), scale,
        sums.data_ptr(), sums.scalar_type() == kRealType, direct && accumulate, allow_tf32_};
    for (const std::span<const Pair> batch : batches) {
      differentiate_weight(call_, job, batch);
      job.accumulate = true;
    }
    if (!direct) accumulate ? result.add_(sums) : result.copy_(sums);
  }

 private:
  // Reorders the pairs into runs that one call can take.
  static std::vector<std::span<const Pair>> into_batches(std::vector<Pair>& pairs) {
    const auto orientation = [](const Pair& pair) { return 2 * pair.x.first + pair.dy.first; };
    std::erase_if(pairs, [](const Pair& pair) { return pair.x.tokens == 0; });
    if (pairs.size() > 1) std::ranges::stable_sort(pairs, {}, orientation);
    std::vector<std::span<const Pair>> batches;
    for (auto begin = pairs.begin(), end = begin; begin != pairs.end(); begin = end) {
      while (end != pairs.end() && end - begin < kMostPairs && orientation(*end) == orientation(*begin)) ++end;
      batches.emplace_back(begin, end);
    }
    return batches;
  }

  template <typename Entry>
  const Entry* table(const Tensor& tensor) {
    return static_cast<const Entry*>(call_.dense(tensor, at::kInt));
  }

  const Real* reals_or_null(const Tensor& tensor) { return tensor.defined() ? call_.reals(tensor) : nullptr; }

  Call call_;
  Layout layout_;
  const Tensor& tiles_;
  bool allow_tf32_;
};

// Undefined if there is no gate.
Tensor as_reals(const OptionalTensor& gate) {
  if (!gate) return Tensor();
  return gate->scalar_type() == kRealType ? *gate : gate->detach().to(kRealType);
}

// The gradients of x, the weight, the bias and the gate. Those that are not wanted are undefined.
std::tuple<Tensor, Tensor, Tensor, Tensor> gradients(const Tensor& gradient, const Tensor& x, const Tensor& weight,
                                                     const OptionalTensor& gate, const Tensor& counts,
                                                     const Tensor& tiles, std::array<bool, 4> wanted, bool allow_tf32) {
  const auto [wants_dx, wants_d_weight, wants_d_bias, wants_d_gate] = wanted;
  Layer layer(weight, counts, tiles, allow_tf32);
  const Matrix dy(gradient);
  const Tensor factors = as_reals(gate);
  Tensor dx, d_weight, d_bias, d_gate;
  if (wants_dx) dx = layer.product(dy, weight, factors, Tensor(), true);
  if (wants_d_gate) {
    const Tensor ungated = weight.new_empty(weight.sizes(), kRealType);
    layer.sum_pairs(ungated, {{Matrix(x).features, dy.features}}, Tensor(), 1, false);
    d_gate = ungated.mul(weight).sum({1, 2}).to(gate->scalar_type());
    if (wants_d_weight) {
      const Tensor per_block = factors.view({-1, 1, 1});
      d_weight = ungated.mul_(per_block).to(kScalarType).masked_fill_(per_block.eq(0), 0);
    }
  } else if (wants_d_weight) {
    d_weight = new_like(weight);
    layer.sum_pairs(d_weight, {{Matrix(x).features, dy.features}}, factors, 1, false);
  }
  if (wants_d_bias) d_bias = dy.owner.view({dy.features.tokens, dy.features.width}).sum(0, false, kScalarType);
  return {dx, d_weight, d_bias, d_gate};
}

struct LinearRule {
  static constexpr auto kName = "block_sparse_linear";
  using Options = std::tuple<bool, bool>;

  // The leaves are x, the weight, and those of the bias and the gate that were given.
  static Tensors backward(const Tensor& gradient, const Tensors& saved, const std::vector<bool>& wanted, bool has_bias,
                          bool allow_tf32) {
    const OptionalTensor gate = if_defined(saved[2]);
    const auto [dx, d_weight, d_bias, d_gate] =
        gradients(gradient, saved[0], saved[1], gate, saved[3], saved[4],
                  {wanted[0], wanted[1], has_bias && wanted[2], gate && wanted.back()}, allow_tf32);
    return has_bias ? Tensors{dx, d_weight, d_bias, d_gate} : Tensors{dx, d_weight, d_gate};
  }
};

Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, const OptionalTensor& gate,
              const Tensor& counts, const Tensor& tiles, bool allow_tf32) {
  Layer layer(weight, counts, tiles, allow_tf32);
  const Matrix input(x);
  const Tensor factors = as_reals(gate);
  Tensor y = layer.product(input, weight, factors, bias.value_or(Tensor()), false);
  Tensors leaves{x, weight};
  if (bias) leaves.push_back(*bias);
  if (gate) leaves.push_back(*gate);
  if (!needs_gradient(leaves)) return y;
  // Only the gradients of the weight and the gate read x, so a frozen layer does not keep it alive.
  const bool reads_x = weight.requires_grad() || (gate && gate->requires_grad());
  return differentiable<LinearRule>(y, leaves, {reads_x ? input.owner : Tensor(), weight, factors, counts, tiles},
                                    {bias.has_value(), allow_tf32});
}

void sum_weight_gradients(const Tensor& result, at::TensorList xs, at::TensorList dys, const OptionalTensor& gate,
                          const Tensor& counts, const Tensor& tiles, double scale, bool accumulate, bool allow_tf32) {
  Layer layer(result, counts, tiles, allow_tf32);
  const std::vector<Matrix> inputs(xs.begin(), xs.end()), upstream(dys.begin(), dys.end());
  std::vector<Pair> pairs;
  for (size_t i = 0; i < inputs.size(); ++i) pairs.push_back({inputs[i].features, upstream[i].features});
  result.unsafeGetTensorImpl()->bump_version();  // so that autograd notices if it had saved the tensor
  layer.sum_pairs(result, std::move(pairs), as_reals(gate), scale, accumulate);
}

}  // namespace

SEQTRAIN_LIBRARY(library) {
  library.def("linear", &linear);
  library.def("gradients", &gradients);
  library.def("sum_weight_gradients", &sum_weight_gradients);
}

}  // namespace seqtrain::block_sparse
