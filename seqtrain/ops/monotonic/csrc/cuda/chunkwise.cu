// Soft attention over chunks (see kernels.h), at a cost per position that follows the chunk's size.
//
// Short chunks, the usual kind, stay in registers: a thread produces a segment of a row from every window that reaches
// into it. With longer ones a block produces a stretch of a long row, or several short rows. Its threads first take
// the softmax of each window, into shared memory, and then each position collects from the windows that hold it.
#include <cuda/std/array>

#include "row_scan.cuh"

namespace seqtrain::monotonic {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 4;
constexpr int kWindows = kThreads * kPerThread;  // in shared memory at a time
constexpr int kGroup = 4;                        // terms of a window that are taken at once

// Serves chunks of more than kLongest / 2 positions, and up to kLongest; with 2, of one position as well.
template <bool kAligned, bool kBackward, int kLongest>
__global__ void __launch_bounds__(kThreads)
    short_chunk_kernel(Shape shape, int chunk_size, int segments, Attention arrays) {
  await_previous_kernel();
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x, row = thread / segments;
  if (row >= shape.rows()) return;
  const int first = int(thread - row * segments) * kSegment;
  const int64_t start = row * shape.sources;
  const auto around = [&](const void* array) {
    const auto at = [&](int position) {
      return Segment<kAligned>(static_cast<const Scalar*>(array) + start, position, shape.sources);
    };
    return cuda::std::array{at(greater(first - kSegment, 0)), at(first), at(first + kSegment)};
  };
  const auto alpha = around(arrays.alpha), energy = around(arrays.energy),
             gradient = around(kBackward ? arrays.gradient : arrays.energy);
  const int length = row_length(shape, row);
  const auto value = [&](const auto& three, int j, Real padding) {
    return unsigned(first + j) < unsigned(length) ? three[(j + kSegment) / kSegment][(j + kSegment) % kSegment]
                                                  : padding;
  };

  Real totals[kSegment] = {}, d_alpha[kSegment];
#pragma unroll
  for (int k = 0; k < kSegment + kLongest - 1; ++k) {
    Real terms[kLongest], weighted = 0;
#pragma unroll
    for (int back = 0; back < kLongest; ++back)
      terms[back] = back < kLongest / 2 || back < chunk_size ? value(energy, k - back, -kInfinity) : -kInfinity;
    const auto window = ExpSum<Real>::of(terms);
#pragma unroll
    for (int back = 0; back < kLongest; ++back) {
      terms[back] = exponential(terms[back] - window.shift());
      weighted += terms[back] * value(gradient, k - back, 0);
    }
    const Real inverse = inverse_of_sum(window.sum), weight = value(alpha, k, 0) * inverse, mean = weighted * inverse;
    if (k < kSegment) d_alpha[k] = first + k < length ? mean : 0;
#pragma unroll
    for (int j = greater(k - kLongest + 1, 0); j <= lesser(k, kSegment - 1); ++j)
      totals[j] += terms[k - j] * (kBackward ? weight * (value(gradient, j, 0) - mean) : weight);
  }
  Segment<kAligned>::store(static_cast<Scalar*>(arrays.result) + start, first, shape.sources, totals);
  if (kBackward) Segment<kAligned>::store(static_cast<Scalar*>(arrays.d_alpha) + start, first, shape.sources, d_alpha);
}

template <int kLongest>
void attend_in_short_chunks(Context& context, const Shape& shape, int chunk_size, Attention attention) {
  const int segments = ceil_div(shape.sources, kSegment);
  with_constant(shape.sources % kVector == 0, [&](auto aligned) {
    constexpr bool kAligned = decltype(aligned)::value;
    launch(context,
           attention.gradient ? short_chunk_kernel<kAligned, true, kLongest>
                              : short_chunk_kernel<kAligned, false, kLongest>,
           {ceil_div(shape.rows() * segments, kThreads), kThreads}, shape, chunk_size, segments, attention);
  });
}

struct Window {
  ExpSum<Real> softmax;
  Real weighted = 0;  // the same sum, each term times its gradient

  // `energy` and `gradient` point at the last of `count` more positions, of which this takes up to kGroup.
  template <bool kBackward, bool kEmpty>
  __device__ __forceinline__ void add_group(const Scalar* energy, const Scalar* gradient, int count) {
    Real energies[kGroup];
    const Real old_peak = softmax.peak;
#pragma unroll
    for (int back = 0; back < kGroup; ++back) {
      energies[back] = back < count ? Real(energy[-back]) : -kInfinity;
      softmax.peak = fmax(softmax.peak, energies[back]);
    }
    if (!kEmpty) {
      const Real decay = exponential(old_peak - softmax.shift());
      softmax.sum *= decay, weighted *= decay;
    }
#pragma unroll
    for (int back = 0; back < kGroup; ++back) {
      const Real term = exponential(energies[back] - softmax.shift());
      softmax.sum += term;
      if (kBackward) weighted += term * (back < count ? Real(gradient[-back]) : 0);
    }
  }
};

// A row is cut into `stretches` of `stretch` positions, each for blockDim.x threads.
template <bool kBackward>
__global__ void __launch_bounds__(kThreads, sizeof(Real) == 4 ? 4 : 2)
    long_chunk_kernel(Shape shape, int chunk_size, int stretch, unsigned stretches, Attention arrays) {
  __shared__ Real all_shifts[kWindows], all_weights[kWindows], all_means[kBackward ? kWindows : 1];
  await_previous_kernel();
  const int width = blockDim.x, slots = width * kPerThread, first_slot = threadIdx.y * slots;
  Real *shifts = all_shifts + first_slot, *weights = all_weights + first_slot, *means = all_means + first_slot;
  // Threads past the last row repeat it, as the barriers need them, but store nothing.
  const int64_t own_row = int64_t(blockIdx.x / stretches) * blockDim.y + threadIdx.y,
                row = lesser(own_row, shape.rows() - 1);
  const int first = blockIdx.x % stretches * stretch, remaining = shape.sources - first;
  const int positions = own_row == row ? lesser(stretch, remaining) : 0,
            windows = lesser(stretch + chunk_size - 1, remaining);
  const int64_t begin = row * shape.sources + first;
  const auto from_begin = [&](const void* array) { return static_cast<const Scalar*>(array) + begin; };
  const Scalar *alpha = from_begin(arrays.alpha), *energy = from_begin(arrays.energy),
               *gradient = from_begin(arrays.gradient);

  // The first round's windows end at this thread's own positions, so these loads serve both phases.
  Real totals[kPerThread] = {}, own_energy[kPerThread], own_gradient[kPerThread], own_alpha[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int j = lesser<int>(i * width + threadIdx.x, windows - 1);
    own_energy[i] = Real(energy[j]);
    own_alpha[i] = Real(alpha[j]);
    if (kBackward) own_gradient[i] = Real(gradient[j]);
  }
  const int real = row_length(shape, row) - first;

  const auto take_round = [&](int round, auto alpha_at) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int slot = i * width + threadIdx.x, k = round + slot;
      if (k >= windows) break;
      const int size = k < real ? lesser(chunk_size, first + k + 1) : 0;
      Window window;
      window.add_group<kBackward, true>(energy + k, gradient + k, size);
#pragma unroll 1
      for (int back = kGroup; back < size; back += kGroup)
        window.add_group<kBackward, false>(energy + (k - back), gradient + (k - back), size - back);
      const Real inverse = inverse_of_sum(window.softmax.sum), mean = window.weighted * inverse;
      shifts[slot] = window.softmax.shift();
      weights[slot] = alpha_at(i, k) * inverse;
      if (kBackward) means[slot] = mean;
      if (kBackward && k < positions) static_cast<Scalar*>(arrays.d_alpha)[begin + k] = Scalar(mean);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int j = i * width + threadIdx.x;
      if (j >= positions) break;
      const int end = lesser(lesser(j + chunk_size, real) - round, slots);
#pragma unroll 1
      for (int group = greater(j - round, 0); group < end; group += kGroup) {
#pragma unroll
        for (int ahead = 0; ahead < kGroup; ++ahead) {
          const int slot = group + ahead;
          if (slot >= end) continue;
          const Real term = weights[slot] * exponential(own_energy[i] - shifts[slot]);
          totals[i] += kBackward ? term * (own_gradient[i] - means[slot]) : term;
        }
      }
    }
  };
  take_round(0, [&](int i, int) { return own_alpha[i]; });
#pragma unroll 1
  for (int round = slots; round < windows; round += slots) {
    __syncthreads();
    take_round(round, [&](int, int k) { return Real(alpha[k]); });
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int j = i * width + threadIdx.x;
    if (j < positions) static_cast<Scalar*>(arrays.result)[begin + j] = Scalar(totals[i]);
  }
}

}  // namespace

void attend_in_chunks(Context& context, const Shape& shape, int chunk_size, Attention attention) {
  if (chunk_size <= 2) return attend_in_short_chunks<2>(context, shape, chunk_size, attention);
  if (chunk_size <= 4) return attend_in_short_chunks<4>(context, shape, chunk_size, attention);
  if (chunk_size <= 8) return attend_in_short_chunks<8>(context, shape, chunk_size, attention);
  int width = kThreads;
  while (width > 1 && width / 2 * kPerThread >= shape.sources) width /= 2;
  // With small chunks, one round of windows serves a whole stretch.
  const int longest =
      shape.sources <= kWindows ? kWindows : greater(kWindows - round_up(chunk_size - 1, kWarp), kWindows / 2);
  const int stretches = ceil_div(shape.sources, longest), stretch = round_up(ceil_div(shape.sources, stretches), kWarp);
  launch(context, attention.gradient ? long_chunk_kernel<true> : long_chunk_kernel<false>,
         {ceil_div(shape.rows(), kThreads / width) * stretches, dim3(width, kThreads / width)}, shape, chunk_size,
         stretch, unsigned(stretches), attention);
}

}  // namespace seqtrain::monotonic
