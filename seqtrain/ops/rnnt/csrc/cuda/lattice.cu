// The recurrences of lattice.h. A block sweeps one direction of one item, a diagonal per step and a cell per
// thread. The steps are serial, so all that matters is their latency: recent diagonals stay in shared memory
// where they fit, and arcs are fetched into L1 some steps ahead. Cell gradients then take a thread per cell.
#include <cassert>

#include "../kernels.h"
#include "cuda/launch.cuh"

namespace seqtrain::rnnt {
namespace {

constexpr int kMaxSweepThreads = 512;
constexpr int kLookahead = 8;
constexpr size_t kMaxRecentBytes = 48 * 1024;

__device__ void check_values(const Batch& batch, int item) {
  if (threadIdx.x == 0) {
    assert(batch.frame_lengths[item / batch.hypotheses] == batch.frames_of(item) &&
           "logit_lengths must be between 0 and the number of frames");
    assert(batch.target_lengths[item] == batch.labels_of(item) &&
           "target_lengths must be between 0 and the width of targets");
  }
  for (int u = threadIdx.x; u < batch.labels_of(item); u += blockDim.x) {
    assert(batch.label_at(item, u) >= 0 && "targets must be inside the vocabulary");
    assert(batch.target(item, u) != batch.blank && "targets must not contain the blank");
  }
}

// `recent_rows` diagonals fit in shared memory; with 0, earlier scores are read back from `all_scores`.
template <Sweep kSweep, bool kTimed>
__device__ void sweep_item(ItemLattice<kTimed>& item, double* all_scores, int recent_rows) {
  extern __shared__ double recent_scores[];
  constexpr int kStep = kSweep == Sweep::kAlphas ? 1 : -1;
  if (item.diagonals() == 0) return;
  item.seek(kStep > 0 ? 0 : item.diagonals() - 1);
  Diagonals<double> scores = item.view(all_scores);
  Diagonals<double> recent = recent_rows ? Diagonals<double>{recent_scores, recent_rows, scores.width, 0} : scores;
  const int lookahead = kStep * lesser(kLookahead, scores.rows);
  const int planes = Arcs::kDuration + (kTimed ? item.lattice.batch.durations : 0);
  for (int remaining = item.diagonals(); remaining > 0; --remaining) {
#pragma unroll 1
    for (int u = threadIdx.x; u <= item.labels; u += blockDim.x) {
      const Real* ahead = &item.arcs(lookahead, u);
      for (int plane = Arcs::kBlank; plane < planes; ++plane) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(ahead + plane * item.plane));
      }
      if (unsigned(item.diagonal - u) < unsigned(item.frames)) {
        const double score = item.template score<kSweep>(recent, u);
        recent[u] = score;
        scores[u] = score;
      }
    }
    item.advance(kStep);
    scores.advance(kStep);
    recent.advance(kStep);
    __syncthreads();
  }
}

// The first `items` blocks sweep betas, and any others alphas.
template <bool kTimed>
__global__ void __launch_bounds__(kMaxSweepThreads)
    sweep_kernel(const __grid_constant__ Lattice lattice, int recent_rows, Real* costs) {
  await_previous_kernel();
  ItemLattice<kTimed> item(lattice, blockIdx.x % lattice.batch.items);
  if (blockIdx.x >= lattice.batch.items) return sweep_item<Sweep::kAlphas>(item, lattice.alphas, recent_rows);
  check_values(lattice.batch, item.item);
  sweep_item<Sweep::kBetas>(item, lattice.betas, recent_rows);
  if (threadIdx.x == 0) costs[item.item] = Real(-item.log_likelihood());
}

template <bool kTimed>
__global__ void __launch_bounds__(kMaxSweepThreads)
    best_path_kernel(const __grid_constant__ Lattice lattice, int recent_rows, int64_t* label_frames) {
  await_previous_kernel();
  ItemLattice<kTimed> item(lattice, blockIdx.x);
  check_values(lattice.batch, item.item);
  sweep_item<Sweep::kBestSuffixes>(item, lattice.betas, recent_rows);
  if (threadIdx.x == 0) item.trace_best_path(label_frames + int64_t(item.item) * (lattice.batch.positions - 1));
}

// Threads follow the skewed order, which most of the traffic is in.
template <bool kTimed>
__global__ void cell_gradient_kernel(const __grid_constant__ Lattice lattice, GradientRules rules, int blocks_per_item,
                                     Real* cell_gradients) {
  await_previous_kernel();
  const Batch& batch = lattice.batch;
  const int index = blockIdx.x % blocks_per_item * blockDim.x + threadIdx.x;
  if (index >= batch.item_cells()) return;
  const int u = index % batch.positions;
  const int t = (index / batch.positions + batch.frames - u % batch.frames) % batch.frames;
  const ItemLattice<kTimed> item(lattice, blockIdx.x / blocks_per_item, t + u);
  Real* record = cell_gradients + batch.cell(item.item, t, u) * CellGradient::size(batch);
  t < item.frames && u <= item.labels ? item.gradient(u, rules, record) : item.clear(record);
}

template <typename Kernel, typename Output>
void launch_sweeps(Context& context, Kernel kernel, const Lattice& lattice, int directions, Output* output) {
  const Batch& batch = lattice.batch;
  int longest_step = 0;
  for (int k = 0; k < batch.durations; ++k) longest_step = greater(longest_step, lattice.durations[k]);
  const size_t bytes = size_t(longest_step + 2) * batch.positions * sizeof(double);
  const bool fits = bytes <= kMaxRecentBytes;
  const Grid grid{int64_t(batch.items) * directions, unsigned(lesser(round_up(batch.positions, kWarp), kMaxSweepThreads)),
                  fits ? bytes : 0};
  launch(context, kernel, grid, lattice, fits ? longest_step + 2 : 0, output);
}

}  // namespace

void sweep(Context& context, const Lattice& lattice, Real* costs) {
  const auto kernel = lattice.batch.durations ? sweep_kernel<true> : sweep_kernel<false>;
  launch_sweeps(context, kernel, lattice, lattice.alphas ? 2 : 1, costs);
}

void find_best_paths(Context& context, const Lattice& lattice, int64_t* label_frames) {
  const auto kernel = lattice.batch.durations ? best_path_kernel<true> : best_path_kernel<false>;
  launch_sweeps(context, kernel, lattice, 1, label_frames);
}

void compute_cell_gradients(Context& context, const Lattice& lattice, GradientRules rules, Real* cell_gradients) {
  constexpr int kThreads = 256;
  const int blocks_per_item = ceil_div(lattice.batch.item_cells(), kThreads);
  const auto kernel = lattice.batch.durations ? cell_gradient_kernel<true> : cell_gradient_kernel<false>;
  launch(context, kernel, {int64_t(lattice.batch.items) * blocks_per_item, kThreads}, lattice, rules, blocks_per_item,
         cell_gradients);
}

}  // namespace seqtrain::rnnt
