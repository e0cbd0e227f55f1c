// Backward rules for eager mode. They live in C++ because a small problem's whole step takes less time than waking
// Python on autograd's thread does. Tracers use the operators that registry.py defines instead.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/core/ivalue.h>

#include <tuple>

namespace seqtrain {

using Tensors = std::vector<at::Tensor>;

struct BackwardRule {
  const char* name;  // of the op, for errors
  Tensors (*gradients)(const at::Tensor& gradient, const Tensors& saved, const std::vector<bool>& wanted,
                       const c10::IValue& options);
};

// Defined in autograd.cpp, so that torch's autograd headers are parsed while the binding compiles.
at::Tensor attach_rule(const BackwardRule& rule, at::Tensor result, at::TensorList inputs, Tensors saved,
                       c10::IValue options);

// Makes a computed result differentiable with respect to `inputs`, through
//   Tensors Rule::backward(gradient, saved, whether each input's gradient is wanted, options...)
// `Rule::kName` names the op, and `Rule::Options` is a tuple of the options' types.
template <typename Rule>
at::Tensor differentiable(at::Tensor result, at::TensorList inputs, Tensors saved, typename Rule::Options options) {
  static constexpr BackwardRule kRule{
      Rule::kName, [](const at::Tensor& gradient, const Tensors& saved, const std::vector<bool>& wanted,
                      const c10::IValue& options) {
        return std::apply([&](auto... unpacked) { return Rule::backward(gradient, saved, wanted, unpacked...); },
                          options.to<typename Rule::Options>());
      }};
  return attach_rule(kRule, std::move(result), inputs, std::move(saved), options);
}

// An optional tensor is saved as an undefined one.
inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

inline bool needs_gradient(at::TensorList inputs) {
  for (const at::Tensor& input : inputs) {
    TORCH_CHECK_NOT_IMPLEMENTED(!input._fw_grad(0).defined(), "seqtrain's ops have no forward-mode derivative");
  }
  return at::GradMode::is_enabled() &&
         std::any_of(inputs.begin(), inputs.end(), [](const at::Tensor& input) { return input.requires_grad(); });
}

}  // namespace seqtrain
