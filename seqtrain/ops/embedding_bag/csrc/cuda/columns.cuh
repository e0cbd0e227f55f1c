// A lane's columns of a slice of rows, and what it keeps of each while it walks a segment.
#pragma once

#include "../kernels.h"
#include "cuda/numbers.cuh"

namespace seqtrain::embedding_bag {

// A slice is kVector columns for each lane of a group. If rows are whole 16-byte vectors (kAligned), a lane's columns
// are adjacent and move together. Otherwise they lie a group's width apart, so that the lanes still move neighbours.
template <bool kAligned>
class Columns {
  struct Separate {
    Scalar elements[kVector];
    __device__ __forceinline__ Real operator[](int j) const { return Real(elements[j]); }
  };

 public:
  using Values = std::conditional_t<kAligned, Pack<Scalar, kVector>, Separate>;

  __device__ __forceinline__ Columns(int dim, int slice, int lanes, int lane)
      : dim_(dim), first_(slice * lanes * kVector + lane * (kAligned ? kVector : 1)), step_(kAligned ? 1 : lanes) {}

  __device__ __forceinline__ bool has(int j) const { return first_ + (kAligned ? 0 : j * step_) < dim_; }

  // Column j of a row. With unsigned factors in bytes, the row's address is one multiply-add.
  template <typename T>
  __device__ __forceinline__ T* at(T* array, int row, int j) const {
    using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    const uint64_t offset = uint64_t(unsigned(row)) * (unsigned(dim_) * unsigned(sizeof(T)));
    return reinterpret_cast<T*>(reinterpret_cast<Byte*>(array + first_) + offset) + j * step_;
  }

  // Zeros unless `wanted`, and past the row's end. What is read only once (kOnce) is the first to leave the cache.
  template <bool kOnce>
  __device__ __forceinline__ Values load(const void* array, int row, bool wanted) const {
    const Scalar* elements = static_cast<const Scalar*>(array);
    Values values{};
    if constexpr (kAligned) {
      const auto* vector = reinterpret_cast<const uint4*>(at(elements, row, 0));
      uint4 bits{};
      if (wanted && has(0)) bits = kOnce ? __ldcs(vector) : *vector;
      memcpy(&values, &bits, sizeof(bits));
    } else {
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        if (wanted && has(j)) values.elements[j] = *at(elements, row, j);
      }
    }
    return values;
  }

  // Stores value(0), value(1) and so on. They too leave the cache first, which keeps the sources in it.
  template <typename Value>
  __device__ __forceinline__ void store(void* array, int row, Value value) const {
    Scalar* elements = static_cast<Scalar*>(array);
    if constexpr (kAligned) {
      const Values values = Values::from(value);
      uint4 bits;
      memcpy(&bits, &values, sizeof(bits));
      if (has(0)) __stcs(reinterpret_cast<uint4*>(at(elements, row, 0)), bits);
    } else {
      for_each([&](int j) { *at(elements, row, j) = Scalar(value(j)); });
    }
  }

  // Calls body(j) for each of the lane's columns that the rows have.
  template <typename Body>
  __device__ __forceinline__ void for_each(Body body) const {
#pragma unroll
    for (int j = 0; j < kVector; ++j) {
      if (has(j)) body(j);
    }
  }

 private:
  int dim_, first_, step_;
};

// Without a branch, around which the compiler would copy the values.
template <typename Values>
__device__ __forceinline__ void replace_if(bool condition, Values& values, const Values& others) {
  constexpr int kWords = sizeof(Values) / sizeof(float);
  float words[kWords], other_words[kWords];
  memcpy(words, &values, sizeof(Values));
  memcpy(other_words, &others, sizeof(Values));
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = select(condition, other_words[i], words[i]);
  memcpy(&values, words, sizeof(Values));
}

// One column's total over some of a segment's terms.
struct Sum {
  Real value;

  __device__ __forceinline__ static Sum empty() { return {0}; }
  __device__ __forceinline__ void clear_if(bool condition) { value = select(condition, Real(0), value); }
  __device__ __forceinline__ void merge(Sum other) { value += other.value; }
};

struct Maximum {
  Real value;
  int winner;

  __device__ __forceinline__ static Maximum empty() { return {0, kNone}; }
  __device__ __forceinline__ void clear_if(bool condition) { *this = condition ? empty() : *this; }

  // For a candidate that comes after all those seen.
  __device__ __forceinline__ void follow_with(Maximum later) {
    if (winner == kNone || beats(later.value, value)) *this = later;
  }

  // In any order.
  __device__ __forceinline__ void merge(Maximum other) {
    if (other.winner == kNone) return;
    if (other.winner < winner && !beats(value, other.value)) *this = other;
    follow_with(other);
  }
};

template <Combine kCombine>
using Total = std::conditional_t<kCombine == Combine::max, Maximum, Sum>;

}  // namespace seqtrain::embedding_bag
