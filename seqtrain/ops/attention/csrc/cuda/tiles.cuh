// A tile of 64 gathered rows that a thread block shares, and attention's two kinds of product with it:
//   start_scores   scores = rows * columns^T
//   start_adding   sums  += weights * columns
// On Hopper, 16-bit products run in the background until `await_products`. The others are done on return.
#pragma once

#include "cuda/ampere.cuh"
#include "fragments.cuh"

#if SEQTRAIN_USES_WGMMA
#include "cuda/hopper.cuh"
#endif

namespace seqtrain::attention {

// Eight neighbouring threads fetch a row, and the same row of every group. Each of them looks up just one group's.
constexpr int kFetchers = kThreads / kGroup;
__device__ __forceinline__ int fetched_row() { return threadIdx.x / kFetchers; }
__device__ __forceinline__ int fetched_vector() { return threadIdx.x % kFetchers; }
__device__ __forceinline__ int looked_up_group() { return threadIdx.x % kGroups; }
__device__ __forceinline__ int looked_up_row() { return looked_up_group() * kGroup + fetched_row(); }

// The indices of the rows to fetch. A negative one reads as zeros.
struct Gather {
  int own, indices[kGroups];

  __device__ __forceinline__ explicit Gather(int looked_up) : own(looked_up) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) indices[group] = __shfl_sync(kAllLanes, own, group, kGroups);
  }
};

// A head's rows, from the column on that this thread fetches.
struct Source : Rows {
  __device__ __forceinline__ Source(const Heads& tensor, int item, int head) : Rows(tensor, item, head) {
    if (kHalfPrecision) data += fetched_vector() * 16;
    asm("" : "+l"(data));  // or the compiler would add up its parts again for every row
  }
};

#if SEQTRAIN_DTYPE_BITS == 16

// In boxes of up to 64 columns, swizzled as Hopper's tensor cores expect. That also suits `ldmatrix`.
template <int kDepth>
struct alignas(1024) Tile {
  static constexpr int kBoxColumns = lesser(kDepth, 64), kBoxVectors = kBoxColumns / kVector;
  static constexpr int kRowBytes = kBoxColumns * sizeof(Scalar), kBoxBytes = kTile * kRowBytes;
  char bytes[kDepth / kBoxColumns * kBoxBytes];

  __device__ __forceinline__ static int offset(int row, int vector) {
    return vector / kBoxVectors * kBoxBytes + row * kRowBytes + (vector ^ row * kBoxVectors / 8) % kBoxVectors * 16;
  }

  __device__ __forceinline__ void fetch(const Source& rows, const Gather& gather) {
    if (kBoxVectors < kFetchers && fetched_vector() >= kBoxVectors) return;
    char* own = bytes + offset(fetched_row(), fetched_vector() % kBoxVectors);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int box = 0; box < kDepth / kBoxColumns; ++box) {
        ampere::copy_vector(own + box * kBoxBytes + group * kGroup * kRowBytes,
                            rows[gather.indices[group]] + box * kBoxColumns, gather.indices[group] >= 0);
      }
    }
  }

#if SEQTRAIN_USES_WGMMA
  // Of the 16 columns from 16 * slice on, or if transposed of those rows.
  template <bool kTransposed>
  __device__ __forceinline__ uint64_t descriptor(int slice) const {
    constexpr int kSlices = kBoxColumns / 16;
    const int start = kTransposed ? slice * 16 * kRowBytes : slice / kSlices * kBoxBytes + slice % kSlices * 32;
    // Outside a cluster an address needs no masking, and cannot carry into the upper word.
    const uint64_t fixed = hopper::operand_descriptor(start, kBoxBytes, kBoxColumns);
    return fixed >> 32 << 32 | (uint32_t(fixed) + (hopper::shared_address(this) >> 4));
  }
#else
  // The 16 x 16 square at a group and a slice: its top left, bottom left, top right and bottom right quarters.
  template <bool kTransposed>
  __device__ __forceinline__ void load_square(uint32_t (&words)[4], int group, int slice) const {
    const int lane = threadIdx.x % kWarp;
    ampere::load_matrices<kTransposed>(words, bytes + offset(group * kGroup + lane % 16, 2 * slice + lane / 16));
  }
#endif
};

#else

static __device__ __align__(16) Scalar zero_row[128];

// Wide types would not fit in shared memory. The products read them through the cache.
template <int kDepth>
struct Tile {
  const Scalar* rows[kTile];

  __device__ __forceinline__ void fetch(const Source& source, const Gather& gather) {
    if (fetched_vector() < kGroups) rows[looked_up_row()] = gather.own >= 0 ? source[gather.own] : zero_row;
  }
};

#endif

// Waits for this thread's copies. A barrier must follow, before the others' are read.
__device__ __forceinline__ void await_copies(bool some_were_tiles) {
  ampere::commit_copies();
  ampere::await_copies<0>();
#if SEQTRAIN_USES_WGMMA
  if (some_were_tiles) hopper::fence_async_proxy();
#endif
}

#if SEQTRAIN_USES_WGMMA

template <int kDepth>
__device__ __forceinline__ void start_scores(Sums<kTile>& scores, const Tile<kDepth>& rows, const Tile<kDepth>& columns,
                                             bool) {
  hopper::begin_products();
#pragma unroll
  for (int slice = 0; slice < kDepth / 16; ++slice)
    hopper::multiply<kTile, false>(scores, rows.template descriptor<false>(slice),
                                   columns.template descriptor<false>(slice), slice > 0);
  hopper::commit_products();
}

template <int kDepth>
__device__ __forceinline__ void start_adding(Sums<kDepth>& sums, const Fragment<kTile>& weights,
                                             const Tile<kDepth>& columns, bool) {
  hopper::begin_products();
#pragma unroll
  for (int group = 0; group < kGroups; ++group)
    hopper::multiply_held<kDepth, true>(sums, weights.words + 4 * group, columns.template descriptor<true>(group),
                                        true);
  hopper::commit_products();
}

#elif SEQTRAIN_DTYPE_BITS == 16

template <int kDepth>
__device__ __forceinline__ void start_scores(Sums<kTile>& scores, const Tile<kDepth>& rows, const Tile<kDepth>& columns,
                                             bool) {
#pragma unroll
  for (Real& score : scores) score = 0;
#pragma unroll
  for (int slice = 0; slice < kDepth / 16; ++slice) {
    uint32_t a[4], b[4];
    rows.template load_square<false>(a, own_group(), slice);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      columns.template load_square<false>(b, group, slice);
      ampere::multiply(scores + 8 * group, a, b[0], b[2]);
      ampere::multiply(scores + 8 * group + 4, a, b[1], b[3]);
    }
  }
}

template <int kDepth>
__device__ __forceinline__ void start_adding(Sums<kDepth>& sums, const Fragment<kTile>& weights,
                                             const Tile<kDepth>& columns, bool) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const uint32_t* own = weights.words + 4 * group;
    uint32_t a[4] = {own[0], own[1], own[2], own[3]}, b[4];
#pragma unroll
    for (int slice = 0; slice < kDepth / 16; ++slice) {
      columns.template load_square<true>(b, group, slice);
      ampere::multiply(sums + 8 * slice, a, b[0], b[1]);
      ampere::multiply(sums + 8 * slice + 4, a, b[2], b[3]);
    }
  }
}

#else

template <typename Body>
__device__ __forceinline__ void with_precision(bool tf32, Body body) {
  if (std::is_same_v<Scalar, float> && tf32) return body(std::true_type());
  body(std::false_type());
}

// The order of a sum's terms is free, so a lane takes four neighbours from either operand.
template <int kDepth>
__device__ __forceinline__ void start_scores(Sums<kTile>& scores, const Tile<kDepth>& rows, const Tile<kDepth>& columns,
                                             bool tf32) {
  using Terms = Pack<Scalar, 4>;
#pragma unroll
  for (Real& score : scores) score = 0;
  with_precision(tf32, [&](auto rounds) {
#pragma unroll 1
    for (int k = threadIdx.x % 4 * 4; k < kDepth; k += 16) {
      const Terms top = Terms::load(rows.rows[own_row(0)] + k), bottom = Terms::load(rows.rows[own_row(1)] + k);
#pragma unroll
      for (int n = 0; n < kTile / 8; ++n) {
        const Terms b = Terms::load(columns.rows[8 * n + threadIdx.x % kWarp / 4] + k);
#pragma unroll
        for (int i = 0; i < 4; i += 2)
          ampere::multiply_words<decltype(rounds)::value>(
              scores + 4 * n, {top[i], bottom[i], top[i + 1], bottom[i + 1]}, b[i], b[i + 1]);
      }
    }
  });
}

template <int kDepth>
__device__ __forceinline__ void start_adding(Sums<kDepth>& sums, const Fragment<kTile>& weights,
                                             const Tile<kDepth>& columns, bool tf32) {
  with_precision(tf32, [&](auto rounds) {
#pragma unroll
    for (int i = 0; i < kTile / 2; i += 4) {
      const Scalar* const* pair = columns.rows + column_of(i) + own_column();
      const Scalar *even = pair[0] + threadIdx.x % kWarp / 4, *odd = pair[1] + threadIdx.x % kWarp / 4;
#pragma unroll
      for (int n = 0; n < kDepth / 8; ++n)
        ampere::multiply_words<decltype(rounds)::value>(sums + 4 * n,
                                                        {weights[i], weights[i + 2], weights[i + 1], weights[i + 3]},
                                                        __ldg(even + 8 * n), __ldg(odd + 8 * n));
    }
  });
}

#endif

// Waits until at most kStillPending products are running, which must leave `results` complete.
template <int kStillPending = 0, typename... Results>
__device__ __forceinline__ void await_products(Results&... results) {
#if SEQTRAIN_USES_WGMMA
  hopper::await_products<kStillPending>();
  (hopper::pin(results), ...);
#endif
}

}  // namespace seqtrain::attention
