// How a reduction is divided: its columns into slices, and its terms into chunks. Both depend on the shapes alone, so
// every sum has a fixed order.
//
// Chunks have a mark every `chunk_size` terms. The first mark within a segment moves back to the segment's start, so
// only a segment with two marks or more is cut, and each of its pieces is the first thing in a chunk.
#pragma once

#include <bit>

#include "../kernels.h"
#include "cuda/numbers.cuh"

namespace seqtrain::embedding_bag {

constexpr int kThreads = 256;
// The source rows that a lane has in flight. A power of two, and the fewest lanes in a group.
constexpr int kBatch = 4;
// What L2 keeps of the sources while the other arrays stream through it.
constexpr int64_t kCachedBytes = 34 << 20;
// A slice narrower than 128 bytes would waste the memory's bursts.
constexpr int kNarrowestSlice = 8;
// With fewer threads than this to a slice, several slices would run at once and compete for L2.
constexpr int64_t kThreadsPerSlice = 192 << 10;
constexpr int kShortestChunk = 16, kLongestChunk = 64;
// A thread that merges a cut segment takes at least kPiecesPerWay pieces, unless there are fewer.
constexpr int kPiecesPerWay = 8, kMostWays = 32;

// A block's task in the second kernel: kThreads / ways columns of a cut segment, with `ways` threads to each.
struct Merge {
  int segment, first_chunk, pieces, ways, first_column;
};

struct Plan {
  int lanes;  // in a group, which walks one slice of one chunk
  int slices, chunk_size, chunks, blocks_per_slice;
  void* pieces = nullptr;  // (chunks, dim) totals of the pieces of cut segments
  Merge* merges = nullptr;
  Real* dots = nullptr;  // (slices, positions)

  explicit Plan(const Reduction& job) {
    const int64_t count = job.terms.count;
    const unsigned vectors = ceil_div(job.dim, kVector);
    lanes = clamped<int>(std::bit_ceil(vectors), kBatch, kWarp);
    // Sources that are read again and again are sliced to stay in L2.
    const auto slice_bytes = [&](int width) { return int64_t(job.source_rows) * width * 16; };
    if (2 * count >= 3 * int64_t(job.source_rows) && slice_bytes(kNarrowestSlice) <= kCachedBytes) {
      while (lanes > greater(kNarrowestSlice, kBatch) && slice_bytes(lanes) > kCachedBytes) lanes /= 2;
    }
    slices = ceil_div(vectors, lanes);
    // Chunks do not get so short that they would cut the usual segment.
    const int64_t shortest = greater<int64_t>(kShortestChunk, count / job.terms.segments);
    chunk_size = kLongestChunk;
    while (chunk_size / 2 >= shortest && count / chunk_size * lanes < kThreadsPerSlice) chunk_size /= 2;
    chunks = ceil_div(count, chunk_size);
    blocks_per_slice = ceil_div(chunks, kThreads / lanes);
  }

  // A cut segment has at least two pieces for each of its ways.
  int64_t most_merges(int dim) const { return int64_t(chunks / 2) * ceil_div(dim, kThreads); }

  // The segment at a chunk's mark, or kNone if there is no such chunk.
  __device__ __forceinline__ int marked(const Terms& terms, int chunk) const {
    return 0 <= chunk && chunk < chunks ? terms.data[chunk * chunk_size].segment : kNone;
  }

  __device__ __forceinline__ int chunk_start(const Terms& terms, int chunk) const {
    if (chunk >= chunks) return terms.count;
    const int mark = chunk * chunk_size, segment = marked(terms, chunk);
    if (chunk == 0 || marked(terms, chunk - 1) == segment || terms.data[mark - 1].segment != segment) return mark;
    return first_where(mark - chunk_size + 1, mark - 1, [&](int i) { return terms.data[i].segment == segment; });
  }

  // Adds the tasks for the cut segment that starts in this chunk. Their order in the list affects no result.
  __device__ __forceinline__ void list_merges(const Reduction& job, int segment, int first_chunk) const {
    const int end = first_where(first_chunk, chunks, [&](int chunk) { return marked(job.terms, chunk) != segment; });
    int ways = 1;
    while (ways < kMostWays && 2 * ways * kPiecesPerWay <= end - first_chunk) ways *= 2;
    const int width = kThreads / ways, tasks = ceil_div(job.dim, width);
    Merge* own = merges + atomicAdd(job.terms.merge_count, tasks);
    for (int task = 0; task < tasks; ++task) own[task] = {segment, first_chunk, end - first_chunk, ways, task * width};
  }
};

}  // namespace seqtrain::embedding_bag
