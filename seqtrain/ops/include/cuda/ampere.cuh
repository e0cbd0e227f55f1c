// Ampere's asynchronous copies and warp matrix products by name.
#pragma once

#include "cuda/numbers.cuh"

namespace seqtrain::ampere {

// Copies 16, 8 or 4 bytes to shared memory, or writes zeros there if the source does not exist.
#define SEQTRAIN_COPY(cache)                                                                                   \
  asm volatile("{ .reg .pred gap;\n setp.eq.b32 gap, %2, 0;\n cp.async." cache                                 \
               ".shared.global [%0], [%1], %3, gap; }" ::"r"(uint32_t(__cvta_generic_to_shared(destination))), \
               "l"(source), "r"(int(exists)), "n"(kBytes)                                                      \
               : "memory")
template <int kBytes = 16>
__device__ __forceinline__ void copy_vector(void* destination, const void* source, bool exists) {
  if constexpr (kBytes == 16) {
    SEQTRAIN_COPY("cg");
  } else {
    SEQTRAIN_COPY("ca");
  }
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit elements. Lane 8i + r gives the address of row r of matrix i.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], const void* row) {
  const auto address = uint32_t(__cvta_generic_to_shared(row));
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

#define SEQTRAIN_MMA(shape, type)                                            \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sums (16 x 8) += a (16 x k) * b (k x 8), where k elements fill 32 bytes. Float32 operands count as TF32.
__device__ __forceinline__ void multiply(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kDType == DType::bfloat16) {
    SEQTRAIN_MMA("m16n8k16", "bf16");
  } else if constexpr (kDType == DType::float16) {
    SEQTRAIN_MMA("m16n8k16", "f16");
  } else {
    SEQTRAIN_MMA("m16n8k8", "tf32");
  }
}

// sums (8 x 8) += a (8 x 4) * b (4 x 8)
__device__ __forceinline__ void multiply(double* sums, double a, double b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(sums[0]), "+d"(sums[1])
      : "d"(a), "d"(b));
}

// A float32 as its nearest TF32 number and the remainder.
struct SplitFloat {
  uint32_t high, low;

  __device__ __forceinline__ explicit SplitFloat(float value) {
    high = (__float_as_uint(value) + 0x1000) & 0xffffe000u;
    low = __float_as_uint(value - __uint_as_float(high));
  }
};

// `multiply` for float32: exact, as high * high + high * low + low * high, unless `tf32` allows the first alone.
__device__ __forceinline__ void multiply_split(float* sums, const uint32_t (&high)[4], const uint32_t (&low)[4],
                                               SplitFloat b0, SplitFloat b1, bool tf32) {
  if (tf32) return multiply(sums, high, b0.high, b1.high);
  // Tensor cores round toward zero, which a long sum would feel, so the running total is kept outside them.
  float part[4] = {};
  multiply(part, low, b0.high, b1.high);
  multiply(part, high, b0.low, b1.low);
  multiply(part, high, b0.high, b1.high);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += part[i];
}

// The 16 x 8 product in any element type. A word is two 16-bit elements, or one of another type.
template <bool kTf32, typename Sum, typename Word>
__device__ __forceinline__ void multiply_words(Sum* sums, const Word (&a)[4], Word b0, Word b1) {
  if constexpr (std::is_same_v<Word, uint32_t>) {
    multiply(sums, a, b0, b1);
  } else if constexpr (std::is_same_v<Word, float>) {
    const SplitFloat a0(a[0]), a1(a[1]), a2(a[2]), a3(a[3]);
    multiply_split(sums, {a0.high, a1.high, a2.high, a3.high}, {a0.low, a1.low, a2.low, a3.low}, SplitFloat(b0),
                   SplitFloat(b1), kTf32);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) multiply(sums + i % 2 * 2, a[i], i < 2 ? b0 : b1);
  }
}

}  // namespace seqtrain::ampere
