// Backward rules for eager mode. They live in C++ because a small problem's whole step takes less time than waking
// Python on autograd's thread does. Tracers use the operators that registry.py defines instead.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <tuple>

namespace seqtrain {

using Tensors = std::vector<at::Tensor>;

// Gives a computed result the gradient rule
//   Tensors Rule::backward(gradient, saved tensors, whether each input's gradient is wanted, options...)
// `Rule::kName` names the op in errors, and `Rule::Options` is a tuple of the options' types.
template <typename Rule>
struct Differentiable : torch::autograd::Function<Differentiable<Rule>> {
  struct Record {
    at::Tensor result;
    Tensors saved;
    typename Rule::Options options;
  };

  static at::Tensor attach(at::TensorList inputs, Record record) { return Differentiable::apply(inputs, &record); }

  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList inputs, Record* record) {
    context->save_for_backward(std::move(record->saved));
    context->saved_data["inputs"] = int64_t(inputs.size());
    context->saved_data["options"] = record->options;
    return std::move(record->result);
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), Rule::kName,
                " has no second derivative, so it cannot be used with create_graph=True");
    std::vector<bool> wanted(context->saved_data["inputs"].toInt());
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = context->needs_input_grad(i);
    Tensors results = std::apply(
        [&](auto... options) {
          return Rule::backward(gradients[0], context->get_saved_variables(), wanted, options...);
        },
        context->saved_data["options"].template to<typename Rule::Options>());
    results.resize(wanted.size());
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!wanted[i]) results[i].reset();
    }
    results.emplace_back();  // for the record
    return results;
  }
};

// An optional tensor is saved as an undefined one.
inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

inline bool needs_gradient(at::TensorList inputs) {
  return at::GradMode::is_enabled() &&
         std::any_of(inputs.begin(), inputs.end(), [](const at::Tensor& input) { return input.requires_grad(); });
}

}  // namespace seqtrain
