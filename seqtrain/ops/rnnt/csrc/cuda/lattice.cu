// The recurrences of lattice.h. A block sweeps one direction of one item, a diagonal per step and a cell per
// thread. The steps are serial, so all that matters is their latency: arcs are fetched some steps ahead, and recent
// scores stay in registers or shared memory. Cell gradients then take a thread per cell.
#include <cassert>

#include "../kernels.h"
#include "cuda/launch.cuh"

namespace seqtrain::rnnt {
namespace {

constexpr int kMaxSweepThreads = 512;
constexpr int kCellThreads = 256;
constexpr int kLookahead = 8;
constexpr int kShortDuration = 4;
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

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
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
  for (int remaining = item.diagonals(); remaining > 0; --remaining) {
#pragma unroll 1
    for (int u = threadIdx.x; u <= item.labels; u += blockDim.x) {
      prefetch(&item.arcs(lookahead, u));
      for (int k = 0; kTimed && k < item.lattice.batch.durations; ++k) prefetch(&item.duration_arc(k, lookahead, u));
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

// The last kCount values, newest first.
template <int kCount>
struct History {
  double values[kCount];

  __device__ History() {
    for (double& value : values) value = -INFINITY;
  }
  __device__ __forceinline__ double operator[](int age) const { return values[age]; }
  __device__ __forceinline__ void push(double value) {
#pragma unroll
    for (int age = kCount - 1; age > 0; --age) values[age] = values[age - 1];
    values[0] = value;
  }
};

// The usual case, with a thread for every position and short durations. A thread keeps its position's recent scores
// in registers and hands one number a step to its neighbour. Arcs that do not exist are -inf, so a step has no
// indexing and no branch.
template <Sweep kSweep, bool kTimed>
__device__ void sweep_in_registers(ItemLattice<kTimed>& item, double* all_scores) {
  __shared__ double handed_over[2][kMaxSweepThreads + 2];
  constexpr bool kForward = kSweep == Sweep::kAlphas;
  constexpr int kStep = kForward ? 1 : -1, kAhead = kTimed ? 2 : kLookahead;
  // Blanks last 1 to kBlanks frames, and labels 0 to kLabels - 1.
  constexpr int kBlanks = kTimed ? kShortDuration : 1, kLabels = kTimed ? kShortDuration + 1 : 1;
  if (item.diagonals() == 0) return;
  item.seek(kForward ? 0 : item.diagonals() - 1);
  Diagonals<double> scores = item.view(all_scores);
  const int u = threadIdx.x;
  const unsigned frames = u <= item.labels ? item.frames : 0;
  int t = item.diagonal - u;

  int choice_of[kLabels];  // -1 for a duration that is not in use
#pragma unroll
  for (int d = 0; d < kLabels; ++d) {
    choice_of[d] = -1;
    for (int k = 0; k < item.lattice.batch.durations; ++k)
      choice_of[d] = item.lattice.durations[k] == d ? k : choice_of[d];
  }
  struct Fetched {
    Real blank = -kInfinity, label = -kInfinity, durations[kLabels];
  };
  // A whole round's arcs are fetched together, because waiting for one load also waits for most issued after it.
  Fetched next_round[kAhead];
  const auto fetch_round = [&] {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot, item.advance(kStep)) {
      const int fetched_t = item.diagonal - u;
      const bool real = unsigned(fetched_t) < frames;
      Fetched& arcs = next_round[slot] = {};
      if (real) {
        const TokenArcs token = item.arcs[u];
        arcs.blank = token.blank;
        arcs.label = token.label;
      }
#pragma unroll
      for (int d = 0; kTimed && d < kLabels; ++d) {
        // An alpha needs each duration from the cell that it leads here from.
        const int back = kForward ? d : 0;
        arcs.durations[d] =
            real && choice_of[d] >= 0 && fetched_t >= back ? item.duration_arc(choice_of[d], -back, u) : -kInfinity;
      }
    }
  };
  fetch_round();
  if (u < 2) handed_over[u][kForward ? 0 : blockDim.x + 1] = -INFINITY;

  // Forward: this position's alphas plus their blank, or label. Backward: its betas, and the next position's.
  History<kBlanks> by_blank;
  History<kLabels> by_label;
  double received = kForward && u == 0 ? 0 : -INFINITY;
  if (!kForward && u == item.labels) by_blank.push(0);
  for (int remaining = item.diagonals(); remaining > 0; remaining -= kAhead) {
    Fetched round[kAhead];
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) round[slot] = next_round[slot];
    fetch_round();
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot, t += kStep, scores.advance(kStep)) {
      const Fetched& arcs = round[slot];
      const double sigma = kTimed ? item.lattice.sigma : 0;
      const double blank = arcs.blank - sigma, label = arcs.label + (item.delay_reward(t) - sigma);
      const auto lasting = [&](int d, double score) { return kTimed ? score + arcs.durations[kTimed ? d : 0] : score; };
      double terms[kBlanks + (kForward ? 1 : kLabels)], score, handed;
#pragma unroll
      for (int d = 1; d <= kBlanks; ++d)
        terms[d - 1] = lasting(d, kForward ? by_blank[d - 1] : by_blank[d - 1] + blank);
      if constexpr (kForward) {
        terms[kBlanks] = received;
        score = ExpSum<double>::of(terms).log();
        by_blank.push(score + blank);
        by_label.push(score + label);
        double landing[kLabels];
#pragma unroll
        for (int d = 0; d < kLabels; ++d) landing[d] = lasting(d, by_label[d]);
        handed = kTimed ? ExpSum<double>::of(landing).log() : landing[0];
      } else {
        by_label.push(received);
#pragma unroll
        for (int d = 0; d < kLabels; ++d) terms[kBlanks + d] = by_label[d] + lasting(d, label);
        handed = score = ExpSum<double>::of(terms).log();
        by_blank.push(score);
      }
      handed_over[slot % 2][u + 1] = handed;
      if (unsigned(t) < frames) scores[u] = score;
      __syncthreads();
      received = handed_over[slot % 2][u + 1 - kStep];
    }
  }
}

// The first `items` blocks sweep betas, and any others alphas.
template <bool kTimed, bool kInRegisters>
__global__ void __launch_bounds__(kMaxSweepThreads, 1)
    sweep_kernel(const __grid_constant__ Lattice lattice, int recent_rows, Real* costs) {
  await_previous_kernel();
  ItemLattice<kTimed> item(lattice, blockIdx.x % lattice.batch.items);
  const auto sweep = [&]<Sweep kSweep>(double* scores) {
    if constexpr (kInRegisters) {
      sweep_in_registers<kSweep>(item, scores);
    } else {
      sweep_item<kSweep>(item, scores, recent_rows);
    }
  };
  if (blockIdx.x >= lattice.batch.items) return sweep.template operator()<Sweep::kAlphas>(lattice.alphas);
  check_values(lattice.batch, item.item);
  sweep.template operator()<Sweep::kBetas>(lattice.betas);
  if (threadIdx.x == 0) costs[item.item] = Real(-item.log_likelihood());
}

template <bool kTimed>
__global__ void __launch_bounds__(kMaxSweepThreads, 1)
    best_path_kernel(const __grid_constant__ Lattice lattice, int recent_rows, int64_t* label_frames) {
  await_previous_kernel();
  ItemLattice<kTimed> item(lattice, blockIdx.x);
  check_values(lattice.batch, item.item);
  sweep_item<Sweep::kBestSuffixes>(item, lattice.betas, recent_rows);
  if (threadIdx.x == 0) item.trace_best_path(label_frames + int64_t(item.item) * (lattice.batch.positions - 1));
}

// Threads follow the skewed order, which the inputs are in. Their records pass through shared memory, so that
// neighbouring lanes write each one in a piece.
template <bool kTimed>
__global__ void __launch_bounds__(kCellThreads)
    cell_gradient_kernel(const __grid_constant__ Lattice lattice, GradientRules rules, int blocks_per_item,
                         Real* cell_gradients) {
  constexpr int kStride = CellGradient::kDuration + (kTimed ? kMaxDurations : 0) + 1;
  __shared__ Real records[kCellThreads][kStride];
  __shared__ int destinations[kCellThreads];
  await_previous_kernel();
  const Batch& batch = lattice.batch;
  const int first = blockIdx.x % blocks_per_item * kCellThreads, index = first + threadIdx.x;
  const int u = index % batch.positions;
  const int t = (index / batch.positions + batch.frames - u % batch.frames) % batch.frames;
  const ItemLattice<kTimed> item(lattice, blockIdx.x / blocks_per_item, t + u);
  t < item.frames&& u <= item.labels ? item.gradient(u, rules, records[threadIdx.x]) : item.clear(records[threadIdx.x]);
  destinations[threadIdx.x] = t * batch.positions + u;
  __syncthreads();
  const int size = kTimed ? CellGradient::size(batch) : CellGradient::kDuration;
  Real* output = cell_gradients + batch.cell(item.item, 0, 0) * size;
  for (int i = threadIdx.x; i < lesser(kCellThreads, batch.item_cells() - first) * size; i += kCellThreads) {
    output[int64_t(destinations[i / size]) * size + i % size] = records[i / size][i % size];
  }
}

int longest_duration(const Lattice& lattice) {
  int longest = 0;
  for (int k = 0; k < lattice.batch.durations; ++k) longest = greater(longest, lattice.durations[k]);
  return longest;
}

template <typename Kernel, typename Output>
void launch_sweeps(Context& context, Kernel kernel, const Lattice& lattice, int directions, Output* output) {
  const Batch& batch = lattice.batch;
  const int recent_rows = longest_duration(lattice) + 2;
  const size_t bytes = size_t(recent_rows) * batch.positions * sizeof(double);
  const bool fits = bytes <= kMaxRecentBytes;
  const Grid grid{int64_t(batch.items) * directions,
                  unsigned(lesser(round_up(batch.positions, kWarp), kMaxSweepThreads)), fits ? bytes : 0};
  launch(context, kernel, grid, lattice, fits ? recent_rows : 0, output);
}

}  // namespace

void sweep(Context& context, const Lattice& lattice, Real* costs) {
  const bool timed = lattice.batch.durations > 0;
  const bool usual = lattice.batch.positions <= kMaxSweepThreads && longest_duration(lattice) <= kShortDuration;
  const auto kernel = usual   ? timed ? sweep_kernel<true, true> : sweep_kernel<false, true>
                      : timed ? sweep_kernel<true, false>
                              : sweep_kernel<false, false>;
  launch_sweeps(context, kernel, lattice, lattice.alphas ? 2 : 1, costs);
}

void find_best_paths(Context& context, const Lattice& lattice, int64_t* label_frames) {
  const auto kernel = lattice.batch.durations ? best_path_kernel<true> : best_path_kernel<false>;
  launch_sweeps(context, kernel, lattice, 1, label_frames);
}

void compute_cell_gradients(Context& context, const Lattice& lattice, GradientRules rules, Real* cell_gradients) {
  const int blocks_per_item = ceil_div(lattice.batch.item_cells(), kCellThreads);
  const auto kernel = lattice.batch.durations ? cell_gradient_kernel<true> : cell_gradient_kernel<false>;
  launch(context, kernel, {int64_t(lattice.batch.items) * blocks_per_item, kCellThreads}, lattice, rules,
         blocks_per_item, cell_gradients);
}

}  // namespace seqtrain::rnnt
