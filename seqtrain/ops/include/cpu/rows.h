// Vectorised operations on one row of numbers.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/cpu/vec/vec.h>

#include <atomic>
#include <vector>

#include "portable.h"

namespace seqtrain {

using Scalar = ScalarAmong<c10::Half, c10::BFloat16>;
using Vector = at::vec::Vectorized<Real>;

// The number of elements that is worth waking a thread for.
constexpr int64_t kThreadGrain = 16384;

inline int64_t rows_per_thread(int64_t row_cost) {
  return greater<int64_t>(1, kThreadGrain / greater<int64_t>(row_cost, 1));
}

// Calls body(task) for each task, on whichever thread is free, which suits tasks of unequal length.
template <typename Body>
void take_in_turn(int64_t tasks, int64_t total_cost, Body body) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, lesser(tasks, ceil_div(total_cost + 1, kThreadGrain)), 1, [&](int64_t, int64_t) {
    for (int64_t task; (task = next++) < tasks;) body(task);
  });
}

constexpr int kCacheLine = 64;

template <typename T>
SEQTRAIN_INLINE void prefetch(const T* elements, int count) {
  for (int offset = 0; offset < count; offset += kCacheLine / sizeof(T)) __builtin_prefetch(elements + offset);
}

// Calls body(offset, count) for each vector of a row; only the last may be short.
template <typename Body>
SEQTRAIN_INLINE void for_each_vector(int size, Body body) {
  int offset = 0;
  for (; offset + Vector::size() <= size; offset += Vector::size()) body(offset, Vector::size());
  if (offset < size) body(offset, size - offset);
}

SEQTRAIN_INLINE Vector first_lanes(int count) { return Vector::arange(0, 1) < Vector(count); }

SEQTRAIN_INLINE Vector load_padded(const Real* source, int count, Real padding) {
  if (count == Vector::size()) return Vector::loadu(source);
  return Vector::blendv(Vector(padding), Vector::loadu(source, count), first_lanes(count));
}

// at::vec::vec_reduce_all is no faster, and its header adds seconds to a build.
template <typename Combine>
SEQTRAIN_INLINE Real fold_lanes(const Vector& vector, Combine combine) {
  Real lanes[Vector::size()];
  vector.store(lanes);
  for (int half = Vector::size() / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] = combine(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

// For x <= 0. Tiny results become zero, because subnormal numbers slow down whatever reads them.
template <typename T>
SEQTRAIN_INLINE at::vec::Vectorized<T> flushed_exp(const at::vec::Vectorized<T>& x) {
  using Values = at::vec::Vectorized<T>;
  if constexpr (std::is_same_v<T, double>) {
    return Values::blendv(x.exp(), Values(0), x < Values(-500));
  } else {
    // e^x = 2^n * e^r, in half the steps of at::vec's. Adding `kRounder` leaves n's exponent bits in the lowest places.
    constexpr float kRounder = 0x1.8p23f + 127;
    const Values rounded = at::vec::fmadd(x, Values(kLog2OfE), Values(kRounder));
    const Values r = at::vec::fmadd(rounded - Values(kRounder), Values(-0.69314718f), x);
    Values series(0.00829031476f);  // a minimax fit, good to 1e-7
    for (const float coefficient : {0.0418979311f, 0.166676362f, 0.499991495f, 0.999999707f, 1.0f})
      series = at::vec::fmadd(series, r, Values(coefficient));
    const auto power = at::vec::cast<int32_t>(rounded) << at::vec::Vectorized<int32_t>(23);
    return Values::blendv(series * at::vec::cast<float>(power), Values(0), x < Values(-50));
  }
}

inline ExpSum<Real> exp_sum(const Real* row, int size) {
  Vector peaks(-kInfinity), sums(0);
  for_each_vector(size, [&](int offset, int count) {
    peaks = at::vec::clamp_min(load_padded(row + offset, count, -kInfinity), peaks);
  });
  ExpSum<Real> total{fold_lanes(peaks, [](Real a, Real b) { return greater(a, b); })};
  const Vector shift(total.shift());
  for_each_vector(size, [&](int offset, int count) {
    sums = sums + flushed_exp(load_padded(row + offset, count, -kInfinity) - shift);
  });
  total.sum = fold_lanes(sums, std::plus<Real>());
  return total;
}

// Lets a thread read and write rows of Scalars as Reals, with no copy when the two are one type.
class RowBuffer {
 public:
  explicit RowBuffer(int size) : values_(kConverts ? size : 0) {}

  const Real* read(const Scalar* row) {
    if constexpr (!kConverts) return reinterpret_cast<const Real*>(row);
    at::vec::convert(row, values_.data(), values_.size());
    return values_.data();
  }

  // Calls fill(Real*) to produce the row.
  template <typename Fill>
  void write(Scalar* row, Fill fill) {
    if constexpr (!kConverts) return fill(reinterpret_cast<Real*>(row));
    fill(values_.data());
    at::vec::convert(values_.data(), row, values_.size());
  }

 private:
  static constexpr bool kConverts = !std::is_same_v<Scalar, Real>;
  std::vector<Real> values_;
};

}  // namespace seqtrain
