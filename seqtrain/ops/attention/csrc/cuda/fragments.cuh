// A tile of 64 rows in the registers of a thread block, as the tensor cores lay it out.
//
// Warp w holds rows 16w to 16w + 15. Its lane 4g + t holds rows g and g + 8, and of every 8 columns 2t and 2t + 1.
#pragma once

#include "../kernels.h"
#include "cuda/numbers.cuh"

namespace seqtrain::attention {

constexpr int kThreads = kGroups * kWarp;

template <int kWidth>
using Sums = Real[kWidth / 2];

template <int kWidth>
using Fragment = Pack<Scalar, kWidth / 2>;

// Of a thread's i-th value: which of its two rows it is in, and its column less `own_column()`.
__device__ __forceinline__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

__device__ __forceinline__ int own_group() { return threadIdx.x / kWarp; }
__device__ __forceinline__ int own_row(int half) { return own_group() * kGroup + threadIdx.x % kWarp / 4 + 8 * half; }
__device__ __forceinline__ int own_column() { return threadIdx.x % 4 * 2; }

// One head of a tensor.
struct Rows {
  char* data;
  int stride;  // in bytes

  __device__ __forceinline__ Rows(const Heads& tensor, int item, int head)
      : data(reinterpret_cast<char*>(tensor.of<Scalar>(item, head))), stride(tensor.row_stride * sizeof(Scalar)) {}

  __device__ __forceinline__ Scalar* operator[](int index) const {
    return reinterpret_cast<Scalar*>(data + int64_t(index) * stride);
  }
};

// The indices of a thread's two rows. A row that does not exist has -1, reads as zeros and is not written.
struct OwnRows {
  int indices[2];

  // Adds the products of the two tensors' elements to each row's total, which is spread over its four lanes.
  template <int kWidth>
  __device__ __forceinline__ void add_products(Real (&totals)[2], const Rows& left, const Rows& right) const {
    for_vectors<kWidth>([&](int half, int column, int) {
      const Vector a = load(left, half, column), b = load(right, half, column);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) totals[half] += a[i] * b[i];
    });
  }

  template <int kWidth>
  __device__ __forceinline__ void store(const Rows& rows, const Fragment<kWidth>& fragment) const {
    for_vectors<kWidth>([&](int half, int column, int first_word) {
      Vector vector;
#pragma unroll
      for (int i = 0; i < kWords; ++i) vector.words[i] = fragment.words[first_word + i * kWordStride];
      exchange(vector);
      if (indices[half] >= 0) vector.store(rows[indices[half]] + column);
    });
  }

  // Sums that go on from `factor` times what the rows hold, or start at zero.
  template <int kWidth>
  __device__ __forceinline__ void start(Sums<kWidth>& sums, bool resumes, const Rows& rows, Real factor) const {
#pragma unroll
    for (Real& sum : sums) sum = 0;
    if (!resumes) return;
    Fragment<kWidth> before;
    for_vectors<kWidth>([&](int half, int column, int first_word) {
      Vector vector = load(rows, half, column);
      exchange(vector);
#pragma unroll
      for (int i = 0; i < kWords; ++i) before.words[first_word + i * kWordStride] = vector.words[i];
    });
    // Without any arithmetic the compiler would keep them as integers, and move them around every product.
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i] = fma(factor, before[i], Real(0));
  }

 private:
  // A pair of 16-bit columns would be too narrow an access, so the four lanes of a row trade theirs.
  static constexpr int kColumns = kHalfPrecision ? 8 : 2, kWords = kHalfPrecision ? 4 : 2;
  static constexpr int kWordStride = kHalfPrecision ? 2 : 1;
  using Vector = Pack<Scalar, kColumns>;

  __device__ __forceinline__ Vector load(const Rows& rows, int half, int column) const {
    return indices[half] < 0 ? Vector{} : Vector::load(rows[indices[half]] + column);
  }

  template <int kWidth, typename Body>
  __device__ __forceinline__ static void for_vectors(Body body) {
#pragma unroll
    for (int i = 0; i < kWidth / (2 * kColumns); ++i)
      body(i % 2, (i / 2 * 4 + threadIdx.x % 4) * kColumns, i / 2 * 2 * kWords + i % 2 * (2 / kWordStride));
  }

  // Lane t's word j changes places with lane j's word t.
  template <typename Words>
  __device__ __forceinline__ static void exchange(Words& vector) {
    if constexpr (kHalfPrecision) {
#pragma unroll
      for (int round = 0; round < 4; ++round) {
        const int bit = 1 + round / 2, low = bit == 1 ? round % 2 * 2 : round % 2;
        const uint32_t a = vector.words[low], b = vector.words[low + bit];
        const bool upper = threadIdx.x & bit;
        const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? a : b, bit);
        vector.words[low] = upper ? received : a, vector.words[low + bit] = upper ? b : received;
      }
    }
  }
};

}  // namespace seqtrain::attention
