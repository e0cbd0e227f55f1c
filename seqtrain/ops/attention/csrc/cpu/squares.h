// Every matrix of the CPU kernels is cut into squares of kGroup x kGroup. So one product serves all head sizes, and
// leaves out whichever squares of scores are wholly hidden.
#pragma once

#include <bit>

#include "../kernels.h"
#include "cpu/tiles.h"

namespace seqtrain::attention {

constexpr int kMostDepth = 128;

// A number for each of a group's queries, or a row of a square.
struct alignas(kCacheLine) Line {
  Real values[kGroup];

  SEQTRAIN_INLINE Vector at(int lane) const { return Vector::loadu(values + lane); }
  SEQTRAIN_INLINE void set(int lane, const Vector& vector) { vector.store(values + lane); }
};

struct Square {
  Line lines[kGroup];

  const Real* data() const { return reinterpret_cast<const Real*>(lines); }
  Real* data() { return reinterpret_cast<Real*>(lines); }

  Square transposed() const {
    Square result;
    at::vec::transpose_mxn<Real, kGroup, kGroup>(data(), kGroup, result.data(), kGroup);
    return result;
  }
};

template <typename Body>
SEQTRAIN_INLINE void for_each_lane(Body body) {
  SEQTRAIN_UNROLL_TILE
  for (int lane = 0; lane < kGroup; lane += kLanes) body(lane);
}

template <typename Body>
SEQTRAIN_INLINE void for_each_bit(unsigned bits, Body body) {
  for (; bits; bits &= bits - 1) body(std::countr_zero(bits));
}

// Squares at equal distances.
struct Factors {
  const Square* first;
  int stride = 1;

  const Real* operator[](int term) const { return first[term * stride].data(); }
};

// Sums a[term] b[term] over the bits of `terms`, with a transposed if asked. Calls finish(line, lane, sum).
template <bool kTransposed, typename Finish>
__attribute__((noinline)) void multiply(Factors a, Factors b, unsigned terms, Finish finish) {
  constexpr int kVectors = kGroup / kLanes, kHeight = 2 * kTileHeight / kVectors;
  constexpr int kRow = kTransposed ? 1 : kGroup, kStep = kTransposed ? kGroup : 1;
  for (int line = 0; line < kGroup; line += kHeight) {
    Tile<kHeight, kVectors> tile;
    for (unsigned rest = terms; rest; rest &= rest - 1) {
      const int term = std::countr_zero(rest);
      tile.add_product(a[term] + line * kRow, kRow, kStep, b[term], kGroup, kGroup);
    }
    tile.for_each([&](int i, int lane, const Vector& sum) { finish(line + i, lane, sum); });
  }
}

// One head's rows of a tensor.
struct HeadRows {
  Scalar* data;
  int64_t stride;

  HeadRows(const Heads& tensor, int item, int head) : data(tensor.of<Scalar>(item, head)), stride(tensor.row_stride) {}

  Scalar* operator[](int index) const { return data + index * stride; }
};

// A tile's or a step's rows of a tensor, as Reals. Each group of rows has `panels` squares along the depth.
// An index of -1 is a gap, which reads as zeros and is not written.
class Rows {
 public:
  const int panels;

  explicit Rows(int depth) : panels(depth / kGroup) {}

  Square* of(int group) { return squares_ + group * panels; }
  const Square* of(int group) const { return squares_ + group * panels; }
  Factors in_panel(int panel) const { return {squares_ + panel, panels}; }

  void load(HeadRows source, const int* indices, unsigned groups, Real factor = 1) {
    for_each_bit(groups, [&](int group) {
      for (int row = 0; row < kGroup; ++row) {
        static constexpr Scalar kZeros[kMostDepth] = {};
        const int index = indices[group * kGroup + row];
        const Scalar* from = index < 0 ? kZeros : source[index];
        for (Square *square = of(group), *end = of(group + 1); square < end; ++square, from += kGroup)
          for_each_lane([&](int lane) { square->lines[row].set(lane, load_reals(from + lane, kLanes) * factor); });
      }
    });
  }

  // Multiplies each row by factor_of(its place in the tile).
  template <typename Factor>
  void store(HeadRows destination, const int* indices, Factor factor_of) const {
    for (int row = 0; row < kTile; ++row) {
      if (indices[row] < 0) continue;
      const Vector factor(factor_of(row));
      for (int panel = 0; panel < panels; ++panel) {
        const Line& line = of(row / kGroup)[panel].lines[row % kGroup];
        Scalar* to = destination[indices[row]] + panel * kGroup;
        for_each_lane([&](int lane) { store_reals(to + lane, line.at(lane) * factor, kLanes); });
      }
    }
  }

  void clear() { std::fill(of(0), of(kGroups), Square{}); }

  // Transposes each square, so that a group's rows lie along the vectors, or back.
  void turn(const Rows& source, unsigned groups) {
    for_each_bit(groups, [&](int group) {
      for (int panel = 0; panel < panels; ++panel) of(group)[panel] = source.of(group)[panel].transposed();
    });
  }

 private:
  Square squares_[kGroups * kMostDepth / kGroup];
};

// products[j][i] = keys[j] . queries[i], for one group of each. The queries are turned.
inline void take_dots(const Rows& keys, int key_group, const Rows& queries, int group, Square& products) {
  multiply<false>({keys.of(key_group)}, {queries.of(group)}, (1 << keys.panels) - 1,
                  [&](int line, int lane, const Vector& sum) { products.lines[line].set(lane, sum); });
}

// sums[i] = kept[i] * sums[i] + the sum over j of weights[j][i] * keys[j], for one group of turned sums.
inline void add_weighted(const Rows& keys, Factors weights, unsigned key_groups, const Line& kept, Square* sums) {
  for (int panel = 0; panel < keys.panels; ++panel) {
    multiply<true>(keys.in_panel(panel), weights, key_groups,
                   [lines = sums[panel].lines, kept](int line, int lane, const Vector& sum) {
                     lines[line].set(lane, at::vec::fmadd(lines[line].at(lane), kept.at(lane), sum));
                   });
  }
}

}  // namespace seqtrain::attention
