// What the plain kernels and Hopper's share.
#pragma once

#include "../kernels.h"
#include "cuda/numbers.cuh"

namespace seqtrain::block_sparse {

// For blocks of 16 and more, where SEQTRAIN_USES_WGMMA.
void multiply_on_hopper(Context& context, const Product& product);
void differentiate_weight_on_hopper(Context& context, const WeightGradient& gradient, std::span<const Pair> pairs);

// Adds the bias to value(0), value(1) and so on, and stores them as one token's output from `feature` on.
template <int kCount, typename Value>
__device__ __forceinline__ void store_output(const Product& product, int64_t token, int feature, Value value) {
  using Run = Pack<Scalar, kCount>;
  const Run bias = product.bias ? Run::load(static_cast<const Scalar*>(product.bias) + feature) : Run{};
  const int64_t width = product.output_blocks() * product.layout.size;
  Run::from([&](int i) {
    return value(i) + bias[i];
  }).store(static_cast<Scalar*>(product.output) + token * width + feature);
}

// Takes sums over the tokens to their places in one block of the result.
class BlockWriter {
 public:
  __device__ __forceinline__ static Real gate_of(const WeightGradient& job, int block) {
    return job.gate ? job.gate[block] : 1;
  }

  __device__ __forceinline__ BlockWriter(const WeightGradient& job, int block, Real gate)
      : job_(job), start_(int64_t(block) * job.layout.size * job.layout.size), gate_(gate) {}
  __device__ __forceinline__ BlockWriter(const WeightGradient& job, int block)
      : BlockWriter(job, block, gate_of(job, block)) {}

  __device__ __forceinline__ void operator()(int row, int column, Real sum) const {
    const Real value = gate_ == 0 ? 0 : job_.scale * gate_ * sum;
    const auto write = [&](auto* result) {
      auto& element = result[start_ + row * job_.layout.size + column];
      element = job_.accumulate ? Real(element) + value : value;
    };
    job_.wide ? write(static_cast<Real*>(job_.result)) : write(static_cast<Scalar*>(job_.result));
  }

 private:
  const WeightGradient& job_;
  int64_t start_;
  Real gate_;
};

}  // namespace seqtrain::block_sparse
