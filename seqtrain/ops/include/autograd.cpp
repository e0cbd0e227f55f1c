// The one autograd node behind every op's eager backward rule. It compiles in half the time that
// torch::autograd::Function's templates would. All builds link one object of it, so it must read no build's defines.

// Leaves out the declarations of every ATen operator.
#define AT_PER_OPERATOR_HEADERS

#include "autograd.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

namespace seqtrain {
namespace {

namespace autograd = torch::autograd;

struct RuleNode final : autograd::Node {
  const BackwardRule& rule;
  c10::IValue options;
  std::vector<autograd::SavedVariable> saved;

  RuleNode(const BackwardRule& rule, at::TensorList inputs, c10::IValue options)
      : Node(autograd::collect_next_edges(inputs)), rule(rule), options(std::move(options)) {}

  std::string name() const override { return std::string(rule.name) + "_backward"; }

  Tensors apply(Tensors&& gradients) override {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(!at::GradMode::is_enabled(), rule.name,
                " has no second derivative, so it cannot be used with create_graph=True");
    if (!gradients[0].defined()) return Tensors(num_outputs());
    Tensors tensors;
    for (const auto& variable : saved) tensors.push_back(variable.unpack(getptr()));
    std::vector<bool> wanted(num_outputs());
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = task_should_compute_output(i);
    Tensors results = rule.gradients(gradients[0], tensors, wanted, options);
    results.resize(wanted.size());
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!wanted[i]) results[i].reset();
    }
    return results;
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& variable : saved) variable.reset_data();
  }
};

// Older releases of torch hold nodes by shared_ptr, and newer ones by intrusive_ptr.
template <typename Pointer = decltype(autograd::Edge::function), typename Node = RuleNode>
Pointer new_node(const BackwardRule& rule, at::TensorList inputs, c10::IValue options) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return Pointer(new Node(rule, inputs, std::move(options)), [](auto* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Node>(rule, inputs, std::move(options));
  }
}

}  // namespace

at::Tensor attach_rule(const BackwardRule& rule, at::Tensor result, at::TensorList inputs, Tensors saved,
                       c10::IValue options) {
  const auto node = new_node(rule, inputs, std::move(options));
  autograd::create_gradient_edge(result, node);
  for (const at::Tensor& tensor : saved)
    static_cast<RuleNode&>(*node).saved.emplace_back(tensor, tensor.is_same(result));
  return result;
}

}  // namespace seqtrain
