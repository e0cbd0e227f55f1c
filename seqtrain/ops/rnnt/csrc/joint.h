// The joint network's inputs, its dropout mask and the rule for skipping cells, for the CPU and CUDA alike.
//
//   hidden(t, u) = dropout(activation(encoder[t] + predictor[u]))
//   logits(t, u) = weight * hidden(t, u) + bias
#pragma once

#include "batch.h"

namespace seqtrain::rnnt {

struct Joint {
  const void* encoder;    // (utterances, T, hidden)
  const void* predictor;  // (items, U + 1, hidden)
  const void* weight;     // (columns, hidden)
  const void* bias;       // (columns,) or null
  int hidden;
  bool relu;  // otherwise tanh
  bool allow_tf32;
  const int64_t* seed;  // null without dropout
  uint32_t drop_below;  // out of DropoutKeys::kRange
  Real keep_scale;
};

// Shaped like the inputs. Either pair may be null when it is not wanted.
struct JointGradients {
  void* encoder;
  void* predictor;
  void* weight;
  void* bias;
};

// Hashes each frame, position and pair of hidden units once; one multiplication then gives the pair's 2 x 15
// random bits in any cell. reference.py has the same function.
struct DropoutKeys {
  static constexpr uint32_t kRange = 1 << 15;
  uint32_t low = 0, high = 0;

  SEQTRAIN_INLINE explicit DropoutKeys(const int64_t* seed) {
    if (seed) low = uint32_t(*seed), high = uint32_t(*seed >> 32);
  }

  // A cell's key is frame ^ position. It and the pair's key are odd, so their product loses no bits.
  SEQTRAIN_INLINE uint32_t frame(int item, int t) const { return key(0, item, t) | 1; }
  SEQTRAIN_INLINE uint32_t position(int item, int u) const { return key(1, item, u) & ~1u; }
  SEQTRAIN_INLINE uint32_t pair(int index) const { return key(2, 0, index) | 1; }

  // Bits 15 and 31 say whether the pair's first and second unit are kept.
  SEQTRAIN_INLINE static uint32_t keep_bits(uint32_t cell_key, uint32_t pair_key, uint32_t drop_below) {
    const uint64_t product = uint64_t(cell_key) * pair_key;
    return ((uint32_t(product) ^ uint32_t(product >> 32)) & (kRange - 1) * 0x10001) + (kRange - drop_below) * 0x10001;
  }
  SEQTRAIN_INLINE static bool keeps(uint32_t cell_key, uint32_t pair_key, int unit, uint32_t drop_below) {
    return keep_bits(cell_key, pair_key, drop_below) >> (unit % 2 * 16 + 15) & 1;
  }

 private:
  // MurmurHash3's finaliser.
  SEQTRAIN_INLINE static uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
  }
  SEQTRAIN_INLINE uint32_t key(uint32_t kind, uint32_t item, uint32_t index) const {
    return mix(mix(mix(low + kind) ^ (high + item)) + index);
  }
};

// The 1-norm of a cell's gradient over all columns. The token columns sum to zero, which gives the rest of them.
SEQTRAIN_INLINE Real gradient_mass(const Batch& batch, const Upstream& upstream, int64_t cell) {
  const Real* record = upstream.record(batch, cell);
  const Real blank = record[CellGradient::kBlank], label = record[CellGradient::kLabel];
  Real mass = std::abs(blank) + std::abs(label) + std::abs(blank + label);
  for (int k = 0; k < batch.durations; ++k) mass += std::abs(record[CellGradient::kDuration + k]);
  return mass;
}

// The backward pass skips cells whose mass is at most this. It is relative to the item's mass per step of a
// path, so a well-trained model's small gradient is as exact as a new model's. `bounded_mass` sums the cells'
// masses, each within the clamp. A NaN here or in a cell keeps the cell.
SEQTRAIN_INLINE Real negligible_mass(const Batch& batch, int item, Real bounded_mass, Real tolerance) {
  return tolerance * bounded_mass / greater(1, batch.frames_of(item) + batch.labels_of(item));
}

}  // namespace seqtrain::rnnt
