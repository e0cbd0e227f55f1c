// The cells that a pass of the joint visits, numbered consecutively so that tensor-core tiles hold no padding.
// Each frame contributes one span of positions: all real ones forward, and backward the range of those whose
// gradient matters. The host never learns the count: it launches enough chunks for every cell, and those past the
// end return at once.
#pragma once

#include <cub/block/block_scan.cuh>

#include "../joint.h"
#include "cuda/numbers.cuh"

namespace seqtrain::rnnt {
namespace {

struct alignas(8) Span {
  int begin, end;
};

// Indexed by item * T + t.
struct CellList {
  Span* spans;
  int64_t* starts;  // the number of a frame's first cell; one more entry holds the total
  int frames;

  CellList(Context& context, const Batch& batch)
      : spans(context.scratch<Span>(batch.items * batch.frames)),
        starts(context.scratch<int64_t>(batch.items * batch.frames + 1)),
        frames(batch.items * batch.frames) {}

  // Probes several places at once, since the search takes as long as its chain of loads.
  __device__ int frame_holding(int64_t number) const {
    constexpr int kProbes = 8;
    int low = 0;
    for (int range = frames; range > 1;) {
      range = ceil_div(range, kProbes);
      int passed = 0;
#pragma unroll
      for (int probe = 1; probe < kProbes; ++probe) passed += starts[lesser(low + probe * range, frames)] <= number;
      low += passed * range;
    }
    return low;
  }
};

// Consecutive cells of a list, which are the rows of the scratch matrices.
struct Chunk {
  // Rows are filled with zeros up to a multiple of this, so that matrix kernels need no bounds on them.
  static constexpr int kAlignment = 256;

  const int64_t* total;
  int64_t first;
  int capacity;

  __device__ int rows() const { return int(clamped<int64_t>(*total - first, 0, capacity)); }
};

constexpr int kFrameThreads = 256;
constexpr int kScanThreads = 1024;

// A warp per frame sums its cells' masses.
__global__ void __launch_bounds__(kFrameThreads) frame_mass_kernel(Batch batch, Upstream upstream, Real* masses) {
  await_previous_kernel();
  const int frame = blockIdx.x * (kFrameThreads / kWarp) + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (frame >= batch.items * batch.frames) return;
  Real mass = 0;
  for (int u = lane, labels = batch.labels_of(frame / batch.frames); u <= labels; u += kWarp) {
    mass += upstream.bounded(gradient_mass(batch, upstream, int64_t(frame) * batch.positions + u));
  }
  mass = sum_across(mass);
  if (lane == 0) masses[frame] = mass;
}

// A warp per frame finds the first and last cell that matter.
__global__ void __launch_bounds__(kFrameThreads)
    span_kernel(Batch batch, Upstream upstream, const Real* masses, Real tolerance, CellList list) {
  await_previous_kernel();
  const int frame = blockIdx.x * (kFrameThreads / kWarp) + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (frame >= list.frames) return;
  const int item = frame / batch.frames, frames = batch.frames_of(item);
  Real item_mass = 0;
  for (int t = lane; t < frames; t += kWarp) item_mass += masses[item * batch.frames + t];
  const Real negligible = negligible_mass(batch, item, sum_across(item_mass), tolerance);
  const int positions = frame % batch.frames < frames ? batch.labels_of(item) + 1 : 0;
  Span span{positions, 0};
  for (int u = lane; u < positions; u += kWarp) {
    if (gradient_mass(batch, upstream, int64_t(frame) * batch.positions + u) <= negligible) continue;
    span = {lesser(span.begin, u), u + 1};
  }
  span = {__reduce_min_sync(kAllLanes, span.begin), __reduce_max_sync(kAllLanes, span.end)};
  if (lane == 0) list.spans[frame] = span.end == 0 ? Span{0, 0} : span;
}

__global__ void __launch_bounds__(kFrameThreads) full_span_kernel(Batch batch, CellList list) {
  await_previous_kernel();
  const int frame = blockIdx.x * kFrameThreads + threadIdx.x, item = frame / batch.frames;
  if (frame >= list.frames) return;
  list.spans[frame] = {0, frame % batch.frames < batch.frames_of(item) ? batch.labels_of(item) + 1 : 0};
}

// One block takes the running sum of the spans' lengths.
__global__ void __launch_bounds__(kScanThreads) number_cells_kernel(CellList list) {
  constexpr int kPerThread = 4;
  using Scan = cub::BlockScan<int64_t, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  await_previous_kernel();
  int64_t total = 0;
  for (int base = 0; base < list.frames; base += kScanThreads * kPerThread) {
    const int first = base + threadIdx.x * kPerThread;
    int64_t counts[kPerThread], round_total;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const Span span = first + i < list.frames ? list.spans[first + i] : Span{0, 0};
      counts[i] = span.end - span.begin;
    }
    Scan(storage).ExclusiveSum(counts, counts, round_total);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (first + i < list.frames) list.starts[first + i] = total + counts[i];
    }
    total += round_total;
    __syncthreads();
  }
  if (threadIdx.x == 0) list.starts[list.frames] = total;
}

CellList list_real_cells(Context& context, const Batch& batch) {
  const CellList list(context, batch);
  launch(context, full_span_kernel, {ceil_div(list.frames, kFrameThreads), kFrameThreads}, batch, list);
  launch(context, number_cells_kernel, {1, kScanThreads}, list);
  return list;
}

CellList list_cells_that_matter(Context& context, const Batch& batch, const Upstream& upstream, Real tolerance) {
  const CellList list(context, batch);
  Real* masses = context.scratch<Real>(list.frames);
  const Grid warp_per_frame{ceil_div(list.frames, kFrameThreads / kWarp), kFrameThreads};
  launch(context, frame_mass_kernel, warp_per_frame, batch, upstream, masses);
  launch(context, span_kernel, warp_per_frame, batch, upstream, masses, tolerance, list);
  launch(context, number_cells_kernel, {1, kScanThreads}, list);
  return list;
}

}  // namespace
}  // namespace seqtrain::rnnt
