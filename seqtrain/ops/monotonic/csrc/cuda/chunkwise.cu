// Soft attention over chunks (see kernels.h), at a cost per position that follows the chunk's size. All rows are taken
// as one long sequence, of which a block produces a stretch. Its threads first take the softmax of each window that
// reaches into the stretch, into shared memory, and then each position collects from the windows that hold it.
#include "row_scan.cuh"

namespace seqtrain::monotonic {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 4;
constexpr int kWindows = kThreads * kPerThread;  // in shared memory at a time

// With small chunks, one round of windows then serves the whole stretch.
__host__ __device__ int stretch_for(int chunk_size) {
  return greater(kWindows - round_up(chunk_size - 1, kWarp), kWindows / 2);
}

// Where an element lies, given its distance from the start of a known row.
struct Place {
  int column, length;
};

template <bool kBackward>
__global__ void __launch_bounds__(kThreads) chunkwise_kernel(Shape shape, int chunk_size, Attention arrays) {
  __shared__ Real shifts[kWindows], weights[kWindows], means[kBackward ? kWindows : 1];
  await_previous_kernel();
  const int64_t begin = int64_t(blockIdx.x) * stretch_for(chunk_size), remaining = shape.rows() * shape.sources - begin;
  const int stretch = int(lesser<int64_t>(stretch_for(chunk_size), remaining));
  const int windows = int(lesser<int64_t>(stretch + chunk_size - 1, remaining));
  const int64_t first_row = begin / shape.sources, first_item = first_row / shape.targets;
  const unsigned first_column = begin - first_row * shape.sources,
                 first_target = first_row - first_item * shape.targets;
  const auto place = [&](int index) {
    const unsigned rows = (first_column + index) / shape.sources;
    const int column = first_column + index - rows * shape.sources;
    return Place{column, shape.lengths.data ? checked_length(shape, first_item + (first_target + rows) / shape.targets)
                                            : shape.sources};
  };
  const auto from_begin = [&](const void* array) { return static_cast<const Scalar*>(array) + begin; };
  const Scalar *alpha = from_begin(arrays.alpha), *energy = from_begin(arrays.energy),
               *gradient = from_begin(arrays.gradient);

  // The first round's windows end at this thread's own positions, so its loads and divisions serve both phases.
  Real totals[kPerThread] = {}, own_energy[kPerThread], own_gradient[kPerThread], own_alpha[kPerThread];
  Place own[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int j = lesser<int>(i * kThreads + threadIdx.x, windows - 1);
    own_energy[i] = Real(energy[j]);
    own_alpha[i] = Real(alpha[j]);
    if (kBackward) own_gradient[i] = Real(gradient[j]);
    own[i] = place(j);
  }

  for (int round = 0; round < windows; round += kWindows) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int slot = i * kThreads + threadIdx.x, k = round + slot;
      if (k >= windows) break;
      const Place end = round == 0 ? own[i] : place(k);
      const int size = end.column < end.length ? lesser(chunk_size, end.column + 1) : 0;
      ExpSum<Real> window;
      for (int back = 0; back < size; ++back) window.peak = fmax(window.peak, Real(energy[k - back]));
      Real weighted = 0;
      for (int back = 0; back < size; ++back) {
        const Real term = exponential(Real(energy[k - back]) - window.shift());
        window.sum += term;
        if (kBackward) weighted += term * Real(gradient[k - back]);
      }
      const Real inverse = inverse_or_zero(window.sum);
      shifts[slot] = window.shift();
      weights[slot] = (round == 0 ? own_alpha[i] : Real(alpha[k])) * inverse;
      if (kBackward) means[slot] = weighted * inverse;
      if (kBackward && k < stretch) static_cast<Scalar*>(arrays.d_alpha)[begin + k] = Scalar(weighted * inverse);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int j = i * kThreads + threadIdx.x;
      if (j >= stretch) break;
      const int end = lesser(j + lesser(chunk_size, own[i].length - own[i].column) - round, kWindows);
      for (int slot = greater(j - round, 0); slot < end; ++slot) {
        const Real term = weights[slot] * exponential(own_energy[i] - shifts[slot]);
        totals[i] += kBackward ? term * (own_gradient[i] - means[slot]) : term;
      }
    }
    if (round + kWindows < windows) __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int j = i * kThreads + threadIdx.x;
    if (j < stretch) static_cast<Scalar*>(arrays.result)[begin + j] = Scalar(totals[i]);
  }
}

}  // namespace

void attend_in_chunks(Context& context, const Shape& shape, int chunk_size, Attention attention) {
  launch(context, attention.gradient ? chunkwise_kernel<true> : chunkwise_kernel<false>,
         {ceil_div(shape.rows() * shape.sources, stretch_for(chunk_size)), kThreads}, shape, chunk_size, attention);
}

}  // namespace seqtrain::monotonic
