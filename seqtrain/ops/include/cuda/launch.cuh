// Launching kernels, and asking the device for its limits.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "portable.h"

namespace seqtrain {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

inline cudaStream_t stream_of(const Context& context) { return static_cast<cudaStream_t>(context.stream); }

struct Grid {
  int64_t blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  int cluster = 0;  // blocks per cluster, if the kernel uses clusters
};

// From Hopper on, a kernel's blocks are set up while the previous kernel still runs. So every kernel calls this
// before it touches global memory.
__device__ __forceinline__ void await_previous_kernel() {
#if SEQTRAIN_CUDA_ARCH >= 90
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

template <typename... Parameters, typename... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) throw std::length_error("the input needs more thread blocks than CUDA can launch");
  if (grid.shared_bytes > 48 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(grid.shared_bytes)));
  }
  cudaLaunchAttribute attributes[2];
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  const unsigned count = SEQTRAIN_CUDA_ARCH < 90 ? 0 : grid.cluster ? 2 : 1;
  const cudaLaunchConfig_t config{dim3(unsigned(grid.blocks)), grid.threads, grid.shared_bytes,
                                  stream_of(context),          attributes,   count};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Calls body(std::true_type) or body(std::false_type), to turn a flag into a template argument.
template <typename Body>
void with_constant(bool flag, Body body) {
  flag ? body(std::true_type()) : body(std::false_type());
}

}  // namespace seqtrain
