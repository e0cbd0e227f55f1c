// Block-sparse attention's maths, and what cpu/ and cuda/ each implement for the binding.
//
// Over the pairs of a query i and a key j that it sees, with s[i, j] = scale * log2(e) * q[i] . k[j]:
//   log_total[i] = log2 of the sum over j of 2^s[i, j]        p[i, j]  = 2^(s[i, j] - log_total[i])
//   output[i]    = sum over j of p[i, j] v[j]                 ds[i, j] = p[i, j] * d_output[i] . (v[j] - output[i])
//   dq[i] = scale * sum over j of ds[i, j] k[j]
//   dk[j] = scale * sum over i of ds[i, j] q[i]               dv[j]    = sum over i of p[i, j] d_output[i]
// Keys past their sequence's length are never read, and have a gradient of zero.
#pragma once

#include <limits>

#include "portable.h"

namespace seqtrain::attention {

// The log_total of a query that sees nothing. It is finite, so that no difference with it is NaN.
constexpr Real kNothingSeen = std::numeric_limits<Real>::lowest();

// A tile is kTile queries or keys. It meets the other kind in steps, each of kGroups groups of kGroup neighbours.
constexpr int kTile = 64, kGroup = 16, kGroups = kTile / kGroup;

// A step through a mask of blocks. Each entry is a group's first row or column of the mask, in positions, plus a bit
// for each group of the tile that meets it. A tile's entries rise, and its last step is filled up with 2^30.
struct alignas(16) ListedStep {
  int entries[kGroups];
};

// Where the steps of each tile of queries, or of keys, start.
struct StepStarts {
  const int* data;  // (heads or 1, tiles + 1)
  int head_stride;  // zero if the heads share a mask
};

enum class Kind { fixed, strided, window, blocks };

struct Pattern {
  Kind kind;
  int size, summary;
  bool causal;
  // For Kind::blocks:
  bool by_position;  // whether a query's position picks its row of the mask, rather than its index
  StepStarts query_starts, key_starts;
  const ListedStep* steps;
};

// A (batch, heads, length, depth) tensor. Each row is contiguous and 16-byte aligned.
struct Heads {
  void* data;
  int64_t batch_stride, head_stride;
  int row_stride;  // of under 2^31 bytes

  template <typename Element>
  SEQTRAIN_INLINE Element* of(int item, int head) const {
    return static_cast<Element*>(data) + item * batch_stride + head * head_stride;
  }
};

struct Problem {
  int batch, heads, key_heads;
  int queries, keys;  // from 0 to 2^28
  int depth;          // 32, 64 or 128
  Pattern pattern;
  Indices lengths;  // (batch), or null. The kernels check the values.
  Real scale;       // positive
  bool allow_tf32;
  Heads q, k, v;
  Heads output;
  Real* log_totals;  // (batch, heads, queries)
};

// Writes `output` and `log_totals`.
void attend(Context& context, const Problem& problem);

struct Gradients {
  Heads d_output, dq, dk, dv;
};

// Reads `output`, `log_totals` and `d_output`, and writes the rest.
void differentiate(Context& context, const Problem& problem, const Gradients& gradients);

}  // namespace seqtrain::attention
