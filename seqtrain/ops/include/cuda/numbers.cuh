// The build's element type on the GPU, wide loads and stores of it, and sums across a warp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/launch.cuh"

#define SEQTRAIN_USES_WGMMA (SEQTRAIN_CUDA_ARCH == 90 && SEQTRAIN_DTYPE_BITS == 16)

namespace seqtrain {

using Scalar = ScalarAmong<__half, __nv_bfloat16>;
constexpr bool kHalfPrecision = sizeof(Scalar) == 2;
constexpr int kVector = 16 / sizeof(Scalar);

// Consecutive elements that move in as few instructions as their size allows.
template <typename T, int kCount>
struct alignas(lesser<size_t>(16, sizeof(T) * kCount)) Pack {
  // Held as words, or the compiler would give each 16-bit element a register of its own.
  using Word = std::conditional_t<sizeof(T) == 2, uint32_t, T>;
  Word words[kCount * sizeof(T) / sizeof(Word)];

  __device__ __forceinline__ static Pack load(const T* source) { return *reinterpret_cast<const Pack*>(source); }
  __device__ __forceinline__ void store(T* destination) const { *reinterpret_cast<Pack*>(destination) = *this; }

  __device__ __forceinline__ Real operator[](int i) const {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    } else if constexpr (std::is_same_v<T, __half>) {
      return __half2float(__ushort_as_half(uint16_t(words[i / 2] >> 16 * (i % 2))));
    } else {
      return words[i];
    }
  }

  // Elements 2i and 2i + 1 of a 16-bit type.
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  __device__ __forceinline__ Pair pair(int i) const {
    Pair result;
    memcpy(&result, &words[i], sizeof(result));
    return result;
  }
  __device__ __forceinline__ void set_pair(int i, Pair value) { memcpy(&words[i], &value, sizeof(value)); }

  // Rounds value(0), value(1) and so on to T.
  template <typename Value>
  __device__ __forceinline__ static Pack from(Value value) {
    Pack result;
#pragma unroll
    for (int i = 0; i < int(sizeof(words) / sizeof(Word)); ++i) {
      if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(result.words[i]) : "f"(value(2 * i)), "f"(value(2 * i + 1)));
      } else if constexpr (std::is_same_v<T, __half>) {
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(result.words[i]) : "f"(value(2 * i)), "f"(value(2 * i + 1)));
      } else {
        result.words[i] = value(i);
      }
    }
    return result;
  }
};

// Fills each half of a word with that half's top bit.
__device__ __forceinline__ uint32_t spread_signs(uint32_t word) {
  asm("prmt.b32 %0, %0, 0, 0xbb99;" : "+r"(word));
  return word;
}

// Adds kCount consecutive values without waiting for memory. With one writer per address it is repeatable.
template <int kCount, typename T>
__device__ __forceinline__ void add_in_memory(T* destination, const T* values) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    if constexpr (SEQTRAIN_CUDA_ARCH >= 90 && std::is_same_v<T, float>) {
      asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(destination + i), "f"(values[i]), "f"(values[i + 1]));
    } else {
      atomicAdd(destination + i, values[i]);
      atomicAdd(destination + i + 1, values[i + 1]);
    }
  }
}

// `condition ? a : b`, hidden from the compiler, which would turn a chain of them into a run-time index and so move
// an array from registers to local memory.
template <typename T>
__device__ __forceinline__ T select(bool condition, T a, T b) {
  if constexpr (sizeof(T) == 4) {
    asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.f32 %0, %0, %1, p; }" : "+f"(a) : "f"(b), "r"(int(condition)));
  } else {
    asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.f64 %0, %0, %1, p; }" : "+d"(a) : "d"(b), "r"(int(condition)));
  }
  return a;
}

// Combines over each aligned group of `lanes` lanes, a power of two. Every lane gets its group's result.
template <typename T, typename Combine>
__device__ __forceinline__ T across_lanes(T value, int lanes, Combine combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

__device__ __forceinline__ Real sum_across(Real value, int lanes = kWarp) {
  return across_lanes(value, lanes, [](Real a, Real b) { return a + b; });
}

__device__ __forceinline__ Real max_across(Real value, int lanes = kWarp) {
  return across_lanes(value, lanes, [](Real a, Real b) { return fmax(a, b); });
}

}  // namespace seqtrain
