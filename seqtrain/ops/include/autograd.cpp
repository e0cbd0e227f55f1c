// The one autograd node behind every op's eager backward rule. Each build compiles its own copy.
#include "autograd.h"

#include <torch/csrc/autograd/custom_function.h>

namespace seqtrain {

struct Operator : torch::autograd::Function<Operator> {
  struct Record {
    const BackwardRule& rule;
    at::Tensor result;
    Tensors saved;
    c10::IValue options;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList inputs, Record* record) {
    context->save_for_backward(std::move(record->saved));
    context->saved_data["rule"] = reinterpret_cast<int64_t>(&record->rule);
    context->saved_data["inputs"] = int64_t(inputs.size());
    context->saved_data["options"] = std::move(record->options);
    return std::move(record->result);
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const auto& rule = *reinterpret_cast<const BackwardRule*>(context->saved_data["rule"].toInt());
    TORCH_CHECK(!at::GradMode::is_enabled(), rule.name,
                " has no second derivative, so it cannot be used with create_graph=True");
    std::vector<bool> wanted(context->saved_data["inputs"].toInt());
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = context->needs_input_grad(i);
    Tensors results =
        rule.gradients(gradients[0], context->get_saved_variables(), wanted, context->saved_data["options"]);
    results.resize(wanted.size());
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!wanted[i]) results[i].reset();
    }
    results.emplace_back();  // for the record
    return results;
  }
};

at::Tensor attach_rule(const BackwardRule& rule, at::Tensor result, at::TensorList inputs, Tensors saved,
                       c10::IValue options) {
  Operator::Record record{rule, std::move(result), std::move(saved), std::move(options)};
  return Operator::apply(inputs, &record);
}

}  // namespace seqtrain
