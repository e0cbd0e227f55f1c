// A radix sort of (row, position) on only the bits that a row can have, and a prefix sum that numbers the rows.
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/launch.cuh"
#include "sort.h"

namespace seqtrain::embedding_bag {
namespace {

// CUB's functions are called twice: to learn how much scratch memory they need, and to run.
template <typename Algorithm>
void run_with_scratch(Context& context, Algorithm algorithm) {
  size_t bytes = 0;
  check(algorithm(nullptr, bytes));
  check(algorithm(context.scratch<char>(greater<size_t>(bytes, 1)), bytes));
}

struct OpensRow {
  const unsigned* keys;
  unsigned rows;

  SEQTRAIN_INLINE int operator()(int i) const { return keys[i] < rows && (i == 0 || keys[i - 1] != keys[i]); }
};

}  // namespace

Keys sort_by_row(Context& context, Keys keys, int count, int rows) {
  if (count == 0) return keys;
  cub::DoubleBuffer<unsigned> row_buffers(keys.rows, context.scratch<unsigned>(count));
  cub::DoubleBuffer<int> position_buffers(keys.positions, context.scratch<int>(count));
  const int bits = std::bit_width(unsigned(rows) | 1);
  run_with_scratch(context, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, row_buffers, position_buffers, count, 0, bits,
                                           stream_of(context));
  });
  return {row_buffers.Current(), position_buffers.Current()};
}

Ranks rank_rows(Context& context, Keys sorted, int count, int rows) {
  const cudaStream_t stream = stream_of(context);
  const auto openings =
      thrust::make_transform_iterator(thrust::counting_iterator<int>(0), OpensRow{sorted.rows, unsigned(rows)});
  int *ranks = context.scratch<int>(count), distinct;
  run_with_scratch(context, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, openings, ranks, count, stream);
  });
  check(cudaMemcpyAsync(&distinct, ranks + count - 1, sizeof(int), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  return {ranks, distinct};
}

}  // namespace seqtrain::embedding_bag
