// kLanes rows side by side, so that a column of them is one vector and a recurrence along the rows needs no scan.
#pragma once

#include "../kernels.h"
#include "vector_scan.h"

namespace seqtrain::monotonic {

class RowGroup {
 public:
  // The last group may have fewer rows. Its other lanes are all padding.
  RowGroup(const Shape& shape, int64_t group)
      : start_(group * kLanes * shape.sources),
        sources_(shape.sources),
        rows_(int(lesser<int64_t>(kLanes, shape.rows() - group * kLanes))) {
    for (int row = 0; row < rows_; ++row) {
      lengths_[row] = shape.lengths.data ? int(shape.stated_length((group * kLanes + row) / shape.targets)) : sources_;
    }
    shortest_ = *std::min_element(lengths_, lengths_ + kLanes);
    longest_ = *std::max_element(lengths_, lengths_ + kLanes);
  }

  int longest() const { return longest_; }

  // Starts to fetch the `part`-th vector of the group `ahead` groups on. The processor does not foresee tiles.
  SEQTRAIN_INLINE void prefetch(const void* array, int ahead, int part) const {
    __builtin_prefetch(static_cast<const Scalar*>(array) + start_ + (int64_t(ahead) * sources_ + part) * kLanes, 0, 2);
  }

  // `columns` has room for a whole number of tiles.
  void read(const void* array, Real padding, Vector* columns) const {
    const Scalar* rows = static_cast<const Scalar*>(array) + start_;
    for (int j = 0; j < longest_; j += kLanes) {
      Tile tile;
      if (j + kLanes <= shortest_) {
        unrolled([&](int row) { tile[row] = load_reals(rows + int64_t(row) * sources_ + j, kLanes); });
      } else {
        unrolled([&](int row) {
          const int count = clamped(lengths_[row] - j, 0, kLanes);
          const Vector values = count > 0 ? load_reals(rows + int64_t(row) * sources_ + j, count) : Vector(0);
          tile[row] = Vector::blendv(Vector(padding), values, first_lanes(count));
        });
      }
      transpose(tile);
      unrolled([&](int column) { columns[j + column] = tile[column]; });
    }
  }

  // The padding becomes zero.
  void write(const Vector* columns, void* array) const {
    Scalar* rows = static_cast<Scalar*>(array) + start_;
    for_each_vector(sources_, [&](int j, int count) {
      Tile tile;
      unrolled([&](int column) { tile[column] = columns[j + column]; });
      transpose(tile);
      if (j + kLanes <= shortest_) {
        return unrolled([&](int row) { store_reals(rows + int64_t(row) * sources_ + j, tile[row], kLanes); });
      }
      unrolled([&](int row) {
        if (row < rows_)
          store_reals(rows + int64_t(row) * sources_ + j, tile[row] & first_lanes(lengths_[row] - j), count);
      });
    });
  }

 private:
  using Tile = Vector[kLanes];

  template <int kHalf>
  struct Interleave {
    constexpr int operator()(int lane) const { return lane % 2 * kLanes + kHalf * kLanes / 2 + lane / 2; }
  };

  template <typename Body>
  SEQTRAIN_INLINE static void unrolled(Body body) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) body(i);
  }

  // Each round of interleaving moves one bit of an element's row number into its lane number.
  SEQTRAIN_INLINE static void transpose(Tile& tile) {
#pragma GCC unroll 4
    for (int round = 1; round < kLanes; round *= 2) {
      Tile next;
      unrolled([&](int i) {
        const Vector &upper = tile[i / 2], &lower = tile[i / 2 + kLanes / 2];
        next[i] = i % 2 ? shuffle<Interleave<1>>(upper, lower) : shuffle<Interleave<0>>(upper, lower);
      });
      unrolled([&](int i) { tile[i] = next[i]; });
    }
  }

  int64_t start_;
  int sources_, rows_, lengths_[kLanes] = {}, shortest_, longest_;
};

}  // namespace seqtrain::monotonic
