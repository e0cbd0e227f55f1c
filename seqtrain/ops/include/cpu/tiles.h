// A small matrix product whose sums stay in registers,
//   sums[i][j] = sum over k of a(i, k) * b[k][j]
// with a broadcast and j along the vectors, and the copies that arrange its operands.
#pragma once

#include "cpu/words.h"

#define SEQTRAIN_UNROLL_TILE _Pragma("GCC unroll 16")

namespace seqtrain {

// A tile of kTileHeight x kTileVectors sums leaves just enough registers for its operands.
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int kTileHeight = 8;
#else
constexpr int kTileHeight = 4;
#endif
constexpr int kTileVectors = 3;

template <int kHeight, int kVectors>
struct Tile {
  Vector sums[kHeight][kVectors];

  SEQTRAIN_INLINE Tile() {
    for_each([&](int, int, Vector& sum) { sum = Vector(0); });
  }

  // a(i, k) is a[i * a_row + k * a_step], and b[k] starts at b[k * b_step].
  template <int kDepth = 1, typename T>
  SEQTRAIN_INLINE void add_product(const Real* a, int a_row, int a_step, const T* b, int b_step, int steps) {
    // Between the turns of a loop, GCC keeps the sums of paired words on the stack.
    SEQTRAIN_UNROLL_TILE
    for (int k = 0; k < steps; ++k, a += a_step, b += b_step) {
      Vector line[kVectors];
      SEQTRAIN_UNROLL_TILE
      for (int v = 0; v < kVectors; ++v) line[v] = load_reals(b + v * kLanes, kLanes);
      SEQTRAIN_UNROLL_TILE
      for (int i = 0; i < kHeight; ++i) {
        const Vector factor(a[i * a_row]);
        SEQTRAIN_UNROLL_TILE
        for (int v = 0; v < kVectors; ++v) sums[i][v] = multiply_add<kDepth>(factor, line[v], sums[i][v]);
      }
    }
  }

  // The other way to vectorise: k lies along the vectors, and the lanes of sums[i][v] add up to a[i] . b[v].
  SEQTRAIN_INLINE void add_dots(const Scalar* a, int a_row, const Real* b, int64_t b_row, int length) {
    for (int k = 0; k < length; k += kLanes) {
      for_each([&](int i, int j, Vector& sum) {
        sum = at::vec::fmadd(load_reals(a + i * a_row + k, kLanes), Vector::loadu(b + j / kLanes * b_row + k), sum);
      });
    }
  }

  SEQTRAIN_INLINE void add_to(Real* totals, int stride, Real factor) {
    for_each([&](int i, int j, Vector& sum) {
      Real* total = totals + i * stride + j;
      at::vec::fmadd(sum, Vector(factor), Vector::loadu(total)).store(total);
    });
  }

  // Calls body(row, first column, sum).
  template <typename Body>
  SEQTRAIN_INLINE void for_each(Body body) {
    SEQTRAIN_UNROLL_TILE
    for (int i = 0; i < kHeight; ++i) {
      SEQTRAIN_UNROLL_TILE
      for (int v = 0; v < kVectors; ++v) body(i, v * kLanes, sums[i][v]);
    }
  }
};

template <typename From, typename To>
SEQTRAIN_INLINE void copy_lines(const From* from, int64_t from_stride, To* to, int64_t to_stride, int lines,
                                int length) {
  for (int line = 0; line < lines; ++line, from += from_stride, to += to_stride) {
    for_each_vector(length, [&](int at, int count) { store_reals(to + at, load_reals(from + at, count), count); });
  }
}

// `lines` and `length` are those of the source.
template <typename From, typename To>
void copy_transposed(const From* from, int64_t from_stride, To* to, int64_t to_stride, int lines, int length) {
  constexpr int kSide = 16;
  alignas(kCacheLine) Real square[kSide * kSide], turned[kSide * kSide] = {};
  const auto turn = [&](int line, int at, auto height, auto width) {
    copy_lines(from + line * from_stride + at, from_stride, square, kSide, height, width);
    at::vec::transpose_mxn<Real, kSide, kSide>(square, kSide, turned, kSide);
    copy_lines(turned, kSide, to + at * to_stride + line, to_stride, width, height);
  };
  for (int line = 0; line < lines; line += kSide) {
    for (int at = 0; at < length; at += kSide) {
      constexpr std::integral_constant<int, kSide> kWhole;
      if (line + kSide <= lines && at + kSide <= length)
        turn(line, at, kWhole, kWhole);
      else
        turn(line, at, lesser(kSide, lines - line), lesser(kSide, length - at));
    }
  }
}

}  // namespace seqtrain
