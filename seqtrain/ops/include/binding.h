// Turns tensors into the plain pointers that kernels take. One binding serves an op's CPU and CUDA builds.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <vector>

#ifdef SEQTRAIN_CUDA_ARCH
#include <c10/cuda/CUDAStream.h>
#endif

#include "portable.h"

// The indirection expands the build's name before TORCH_LIBRARY pastes it.
#define SEQTRAIN_LIBRARY_NAMED(name, library) TORCH_LIBRARY(name, library)
#define SEQTRAIN_LIBRARY(library) SEQTRAIN_LIBRARY_NAMED(TORCH_EXTENSION_NAME, library)

namespace seqtrain {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

constexpr auto kScalarType = c10::CppTypeToScalarType<ScalarAmong<c10::Half, c10::BFloat16>>::value;
constexpr auto kRealType = c10::CppTypeToScalarType<Real>::value;

// A contiguous, unfilled tensor of the same type and device. On the CPU, first touching a large one's pages would take
// longer than most kernels do, so it asks for huge pages. Blocks this large come straight from the kernel.
inline Tensor new_shaped(const Tensor& like, at::IntArrayRef shape) {
  constexpr uintptr_t kHugePage = 2 << 20;
  Tensor result = like.new_empty(shape);
  if (result.is_cpu() && result.nbytes() >= 16 * kHugePage) {
    const auto begin = reinterpret_cast<uintptr_t>(result.data_ptr()), first = round_up(begin, kHugePage);
    madvise(reinterpret_cast<void*>(first), (begin + result.nbytes() - first) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return result;
}

inline Tensor new_like(const Tensor& like) { return new_shaped(like, like.sizes()); }

// Selects a tensor's device and stream, and keeps alive what the kernels of one call read.
class Call final : public Context {
 public:
  explicit Call(const at::Tensor& on) : device_(on.device()), guard_(device_) {
#ifdef SEQTRAIN_CUDA_ARCH
    stream = c10::cuda::getCurrentCUDAStream().stream();
#endif
  }

  // The data of a contiguous, 16-byte aligned version of the tensor.
  const void* dense(const at::Tensor& tensor, at::ScalarType type = kScalarType) {
    TORCH_CHECK(tensor.scalar_type() == type && tensor.device() == device_, "expected ", type, " on ", device_,
                ", got ", tensor.scalar_type(), " on ", tensor.device());
    const bool usable = tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
    return usable ? tensor.const_data_ptr() : keep(tensor.clone(at::MemoryFormat::Contiguous));
  }

  const Real* reals(const at::Tensor& tensor) { return static_cast<const Real*>(dense(tensor, kRealType)); }

  Indices indices(const at::Tensor& tensor) {
    const bool wide = tensor.scalar_type() == at::kLong;
    return {dense(tensor, wide ? at::kLong : at::kInt), wide};
  }

 private:
  const void* keep(at::Tensor tensor) { return copies_.emplace_back(std::move(tensor)).const_data_ptr(); }

  void* allocate(size_t bytes) override {
    return scratch_.emplace_back(c10::GetAllocator(device_.type())->allocate(bytes)).get();
  }

  c10::Device device_;
  c10::DeviceGuard guard_;
  std::vector<at::Tensor> copies_;
  std::vector<c10::DataPtr> scratch_;
};

}  // namespace seqtrain
