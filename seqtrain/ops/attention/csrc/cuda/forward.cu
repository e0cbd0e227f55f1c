// The output and log_total of kernels.h. A thread block takes a tile of queries through their keys, and keeps for
// each query a level m near its highest score so far, the sum of 2^(s - m), and that of 2^(s - m) v.
#include <cassert>

#include "sweep.cuh"

namespace seqtrain::attention {
namespace {

// The level rises, and the sums are rescaled, only when a score exceeds it by this much. Float16 holds 2^8 easily.
constexpr Real kHeadroom = 8;

template <int kDepth>
struct Shared {
  Tile<kDepth> q, kv[kStages][2];
  Arrival arrivals[kStages];
};

template <int kDepth>
struct Softmax {
  Real levels[2], totals[2];  // a row's total is spread over its four lanes
  Sums<kDepth> sums;

  __device__ __forceinline__ Fragment<kTile> weigh(Sums<kTile>& scores, Real factor) {
    Real highest[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) highest[half_of(i)] = fmax(highest[half_of(i)], scores[i]);
    if (__any_sync(kAllLanes, fmax(factor * highest[0] - levels[0], factor * highest[1] - levels[1]) > kHeadroom)) {
      Real shrink[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Real level = fmax(levels[half], factor * max_across(highest[half], 4));
        totals[half] *= shrink[half] = power_of_two(levels[half] - level);
        levels[half] = level;
      }
#pragma unroll
      for (int i = 0; i < kDepth / 2; ++i) sums[i] *= shrink[half_of(i)];
    }
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i)
      totals[half_of(i)] += scores[i] = power_of_two(factor * scores[i] - levels[half_of(i)]);
    return Fragment<kTile>::from([&](int i) { return scores[i]; });
  }
};

template <int kDepth>
__global__ void __launch_bounds__(kThreads, resident_blocks(kDepth, 5))
    forward_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Sweep sweep) {
  auto& shared = shared_memory<Shared<kDepth>>();
  Task<Side::queries> task(problem, sweep, shared.arrivals);
  if (!task.exists()) return;
  shared.q.fetch({problem.q, task.item, task.head}, task.gather_rows());

  const Rows output(problem.output, task.item, task.head);
  Real* log_totals = problem.log_totals + task.first_query(task.head);
  const OwnRows own = task.own_rows();
  // What an earlier pass wrote counts as one key, with its log_total for a score.
  Softmax<kDepth> softmax;
  own.start<kDepth>(softmax.sums, sweep.pass.resumes, output, 1);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    softmax.levels[half] = sweep.pass.resumes && own.indices[half] >= 0 ? log_totals[own.indices[half]] : kNothingSeen;
    softmax.totals[half] = own_column() == 0;
  }

  for (int part = 0; part < sweep.pass.count; ++part) {
    task.walk(
        shared.kv, part, task.head, [](int, int) {}, [] {},
        [&](int stage, auto fetch_next, auto hide) {
          Sums<kTile> scores;
          start_scores<kDepth>(scores, shared.q, shared.kv[stage][0], problem.allow_tf32);
          fetch_next();
          await_products(scores);
          hide(scores);
          start_adding<kDepth>(softmax.sums, softmax.weigh(scores, problem.scale * kLog2OfE), shared.kv[stage][1],
                               problem.allow_tf32);
          await_products(softmax.sums);
        });
  }

  Real shares[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Real total = sum_across(softmax.totals[half], 4);
    shares[half] = 1 / total;
    if (own.indices[half] >= 0 && own_column() == 0)
      log_totals[own.indices[half]] = softmax.levels[half] + logarithm(total) * kLog2OfE;
  }
  own.store<kDepth>(output, Fragment<kDepth>::from([&](int i) { return softmax.sums[i] * shares[half_of(i)]; }));
}

// Apart from the others, because an assertion makes the assembler wait for each of Hopper's products in turn.
__global__ void check_lengths_kernel(Indices lengths, int batch, int keys) {
  await_previous_kernel();
  for (int item = threadIdx.x; item < batch; item += blockDim.x)
    assert(0 <= lengths[item] && lengths[item] <= keys && "lengths must be between 0 and the number of keys");
}

}  // namespace

void attend(Context& context, const Problem& problem) {
  if (problem.lengths.data)
    launch(context, check_lengths_kernel, {1, kThreads}, problem.lengths, problem.batch, problem.keys);
  with_size<32, 128>(problem.depth, [&](auto depth) {
    constexpr int kDepth = decltype(depth)::value;
    for (const Pass& pass : passes_of(problem))
      launch_sweep<Side::queries, Shared<kDepth>>(context, forward_kernel<kDepth>, problem, pass,
                                                  {problem.k, problem.v});
  });
}

}  // namespace seqtrain::attention
