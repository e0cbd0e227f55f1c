// The block-sparse linear layer's maths, and what cpu/ and cuda/ each implement for the binding.
//
// With x[c] the c-th block of a token's features, and W[r, c] a stored block, (out, in):
//   y[r]     = bias[r] + sum over the blocks of row r of gate[r, c] * W[r, c] x[c]
//   dx[c]    = sum over the blocks of column c of gate[r, c] * W[r, c]^T dy[r]          the same, transposed
//   dW[r, c] = scale * gate[r, c] * sum over the tokens of dy[r] x[c]^T
// A block that is absent or has a gate of zero is skipped, so it passes on not even a NaN.
#pragma once

#include <span>

#include "portable.h"

namespace seqtrain::block_sparse {

constexpr int kAbsent = -1;

// The mask as a summed-area table, which gives any block's number and any rectangle's count in four reads.
struct Layout {
  const int* counts;  // (rows + 1, columns + 1): the blocks that lie above row r and left of column c
  int rows, columns;
  int size;  // of a block: 8, 16, 32, 64 or 128
  int blocks;

  SEQTRAIN_INLINE int before(int row, int column) const { return counts[int64_t(row) * (columns + 1) + column]; }

  // The block's place in the weight, or kAbsent.
  SEQTRAIN_INLINE int block_at(int row, int column) const {
    const int to_the_left = before(row + 1, column) - before(row, column);
    const bool present = before(row + 1, column + 1) - before(row, column + 1) > to_the_left;
    return present ? before(row, columns) + to_the_left : kAbsent;
  }
};

// A (tokens, width) matrix. Its data is 16-byte aligned, and `stride` is a multiple of 8 and at least a line's length.
struct Features {
  const void* data;
  int64_t tokens;  // from 1 to 2^31 - 1024
  int width;
  int64_t stride;
  // False: a token's features are contiguous, and `stride` is between tokens. True: a feature's tokens are contiguous,
  // `stride` is between features, and `tokens` is a multiple of 8.
  bool first;
};

// y, or with `transposed` dx from dy. The layout may have no block, but has a row and a column.
struct Product {
  Layout layout;
  bool transposed;
  Features input;
  const void* weight;  // (blocks, size, size)
  const Real* gate;    // (blocks), or null
  const void* bias;    // or null
  void* output;        // contiguous (tokens, output_blocks() * size)
  bool allow_tf32;

  SEQTRAIN_INLINE int output_blocks() const { return transposed ? layout.columns : layout.rows; }
  SEQTRAIN_INLINE int input_blocks() const { return transposed ? layout.rows : layout.columns; }

  // The block that takes one block of the input to one of the output, or kAbsent if it is to be skipped.
  SEQTRAIN_INLINE int live_block(int output, int input) const {
    const int block = transposed ? layout.block_at(input, output) : layout.block_at(output, input);
    return block != kAbsent && gate && gate[block] == 0 ? kAbsent : block;
  }
};

void multiply(Context& context, const Product& product);

struct Pair {
  Features x, dy;  // of equally many tokens
};

// Hopper computes dW in tiles of kTileRows output features by kStrips strips of kStripWidth input features. A band of
// kTileRows lists, from the left, the strips in which it has a block, and each run of kStrips of them makes a tile.
constexpr int kTileRows = 128, kStrips = 8, kStripWidth = 32;
struct GradientTile {
  int row;              // the first output feature
  int strips[kStrips];  // each one's first input feature, or kAbsent at the end of a band's list
};

constexpr int kMostPairs = 8;

// The layout has at least one block.
struct WeightGradient {
  Layout layout;
  const GradientTile* tiles;
  int tile_count;
  const Real* gate;  // or null
  Real scale;
  void* result;     // contiguous (blocks, size, size)
  bool wide;        // whether the result holds Reals rather than the build's element type
  bool accumulate;  // adds to the result
  bool allow_tf32;
};

// Sums over 1 to kMostPairs pairs. Either all of their x have the features first or none has, and the same for dy.
void differentiate_weight(Context& context, const WeightGradient& gradient, std::span<const Pair> pairs);

}  // namespace seqtrain::block_sparse
