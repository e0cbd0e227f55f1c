// Launching kernels, and asking the device for its limits.
#pragma once

#include <cuda_runtime.h>

#include <mutex>
#include <set>
#include <stdexcept>
#include <string>

#include "portable.h"

namespace seqtrain {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

inline int current_device() {
  int device;
  check(cudaGetDevice(&device));
  return device;
}

inline int multiprocessors() {
  int count;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, current_device()));
  return count;
}

// Lifts a kernel's limit of 48 KiB, once for each device. A kernel that needs this always asks for the same amount.
inline void allow_shared_memory(const void* kernel, size_t bytes) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> allowed;
  const std::pair key(kernel, current_device());
  const std::lock_guard lock(mutex);
  if (allowed.contains(key)) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(bytes)));
  allowed.insert(key);
}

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
  if (grid.shared_bytes > 48 * 1024) allow_shared_memory(reinterpret_cast<const void*>(kernel), grid.shared_bytes);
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
