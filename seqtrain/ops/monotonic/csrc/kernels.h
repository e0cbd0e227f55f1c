// The monotonic ops' maths, and what cpu/ and cuda/ each implement for the binding.
//
// Alignment, for target row i, with a = alpha[i - 1] (at first, a one-hot at position 0):
//   q[j] = (1 - p[j-1]) * q[j-1] + a[j]                  alpha[i, j] = p[j] * q[j]
//   G[j] = gradient[i, j] + dq[i + 1, j]                 dq[j] = p[j] * G[j] + (1 - p[j]) * dq[j+1]
//   dp[j] = q[j] * (G[j] - dq[j+1])
// The backward pass recomputes q from alpha. Preserving mass is p = 1 at the last real position.
//
// Soft attention, for one row, with w(k, j) the softmax of the window that ends at k:
//   beta[j] = sum over k of alpha[k] * w(k, j)           d_alpha[k] = sum over j of gradient[j] * w(k, j)
//   d_energy[j] = sum over k of alpha[k] * w(k, j) * (gradient[j] - d_alpha[k])
// With infinite lookback, w(k, j) = share[j] * rest[j+1] * ... * rest[k], where share[j] and rest[j] are the parts of
// window j's softmax at j and before it. Both lie in [0, 1], and each sum becomes a linear recurrence.
#pragma once

#include "portable.h"

namespace seqtrain::monotonic {

// Of contiguous, 16-byte aligned (items, targets, sources) arrays. An item is one head of one sentence.
struct Shape {
  int64_t items;
  int heads, targets, sources;
  Indices lengths;  // of each sentence; null data for none

  SEQTRAIN_INLINE int64_t rows() const { return items * targets; }
  SEQTRAIN_INLINE int64_t stated_length(int64_t item) const { return lengths.data ? lengths[item / heads] : sources; }
};

void align(Context& context, const Shape& shape, bool preserve_mass, const void* p, void* alpha);
void differentiate_alignment(Context& context, const Shape& shape, bool preserve_mass, const void* p, const void* alpha,
                             const void* gradient, void* d_p);

// Without a gradient, fills `result` with beta. With one, fills `result` with d_energy, and `d_alpha`.
struct Attention {
  const void* alpha;
  const void* energy;
  const void* gradient;
  void* result;
  void* d_alpha;
};

void attend_with_lookback(Context& context, const Shape& shape, Attention attention);
void attend_in_chunks(Context& context, const Shape& shape, int chunk_size, Attention attention);

// d_energy[j] under infinite lookback. `later` sums alpha[k] * rest[j+1] * ... * rest[k] over k > j, and
// `later_weighted` the same times d_alpha[k]. Window j's own term stands apart, since its two parts often cancel.
template <typename T>
SEQTRAIN_INLINE T energy_gradient(T share, T alpha, T gradient, T d_alpha, T later, T later_weighted) {
  return share * (alpha * (gradient - d_alpha) + (gradient * later - later_weighted));
}

}  // namespace seqtrain::monotonic
