// The gradients of kernels.h. One kernel takes tiles of queries through their keys for dq, and another tiles of keys
// through their queries for dk and dv. Both compute p and ds afresh. So every sum stays in one thread block's
// registers: there is no atomic addition and no float32 copy of dq, and the result is always repeatable.
#include "sweep.cuh"

#ifndef DQ_BLOCKS
#define DQ_BLOCKS 4
#endif
#ifndef DK_BLOCKS
#define DK_BLOCKS 3
#endif

namespace seqtrain::attention {
namespace {

// Turns a step's scores into p, and its d_output . v into ds. The last two give each value's query's log_total, and
// its mean of d_output . v under p, which is d_output . output.
template <typename Hide, typename LogTotal, typename Mean>
__device__ __forceinline__ void differentiate_softmax(const Problem& problem, Sums<kTile>& scores, Sums<kTile>& slopes,
                                                      Hide hide, const LogTotal& log_total, const Mean& mean) {
  const Real factor = problem.scale * kLog2OfE;
  await_products<1>(scores);
  hide(scores);
#pragma unroll
  for (int i = 0; i < kTile / 2; ++i) scores[i] = power_of_two(factor * scores[i] - log_total(i));
  await_products(slopes);
#pragma unroll
  for (int i = 0; i < kTile / 2; ++i) slopes[i] = scores[i] * (slopes[i] - mean(i));
}

template <int kWidth>
__device__ __forceinline__ Fragment<kWidth> rounded(const Sums<kWidth>& sums, Real factor = 1) {
  return Fragment<kWidth>::from([&](int i) { return factor * sums[i]; });
}

template <int kDepth>
struct QuerySide {
#ifndef DQ_RS
  Tile<kDepth> q, d_output;
#endif
  Tile<kDepth> k[kStages], v[kStages];
};

// The first pass writes `means`, which is (batch, heads, queries).
template <int kDepth>
__global__ void __launch_bounds__(kThreads, resident_blocks(kDepth, DQ_BLOCKS))
    query_gradient_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Sweep sweep,
                          const __grid_constant__ Gradients gradients, Real* means) {
  auto& shared = shared_memory<QuerySide<kDepth>>();
  Task<Side::queries> task(problem, sweep);
  if (!task.exists()) return;
  const Rows d_output(gradients.d_output, task.item, task.head), dq(gradients.dq, task.item, task.head);
  const OwnRows own = task.own_rows();
#ifdef DQ_RS
  const auto q = own.load<kDepth>({problem.q, task.item, task.head}), d_o = own.load<kDepth>(d_output);
#else
  auto &q = shared.q, &d_o = shared.d_output;
  shared.q.fetch({problem.q, task.item, task.head}, task.gather_rows());
  shared.d_output.fetch({gradients.d_output, task.item, task.head}, task.gather_rows());
#endif

  Real own_log_totals[2] = {}, own_means[2] = {};
  if (!sweep.pass.resumes) {
    const Fragment<kDepth> upstream = own.load<kDepth>(d_output),
                           output = own.load<kDepth>({problem.output, task.item, task.head});
#pragma unroll
    for (int i = 0; i < kDepth / 2; ++i) own_means[half_of(i)] += upstream[i] * output[i];
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t query = task.first_query(task.head) + own.indices[half];
    own_means[half] = sum_across(own_means[half], 4);
    if (own.indices[half] < 0) continue;
    own_log_totals[half] = problem.log_totals[query];
    if (sweep.pass.resumes) {
      own_means[half] = means[query];
    } else if (own_column() == 0) {
      means[query] = own_means[half];
    }
  }

  Sums<kDepth> sums;
  own.start<kDepth>(sums, sweep.pass.resumes, dq, 1 / problem.scale);
  const Source k(problem.k, task.item, task.key_head), v(problem.v, task.item, task.key_head);
  for (int part = 0; part < sweep.pass.count; ++part) {
    task.walk(
        sweep.pass.parts[part], task.head,
        [&](int stage, const Gather& gather) { shared.k[stage].fetch(k, gather), shared.v[stage].fetch(v, gather); },
        [&](int stage, auto fetch_next, auto hide) {
          Sums<kTile> scores, slopes;
          start_scores<kDepth>(scores, q, shared.k[stage], problem.allow_tf32);
          start_scores<kDepth>(slopes, d_o, shared.v[stage], problem.allow_tf32);
          fetch_next();
          differentiate_softmax(
              problem, scores, slopes, hide, [&](int i) { return own_log_totals[half_of(i)]; },
              [&](int i) { return own_means[half_of(i)]; });
          start_adding<kDepth>(sums, rounded<kTile>(slopes), shared.k[stage], problem.allow_tf32);
          await_products(sums);
        });
  }
  task.own_rows().store<kDepth>(dq, rounded<kDepth>(sums, problem.scale));
}

// A number for each of a step's queries, in an order that gives a thread its four of each group in one read.
struct PerColumn {
  Pack<Real, 4> quarters[kGroups][4];

  __device__ __forceinline__ Real* place_of(int column) {
    return &quarters[column / kGroup][column % 8 / 2].words[column / 8 % 2 * 2 + column % 2];
  }
  __device__ __forceinline__ Real operator()(int i) const {
    return quarters[i / 8][threadIdx.x % 4][i / 4 % 2 * 2 + i % 2];
  }
};

template <int kDepth>
struct KeySide {
  Tile<kDepth> k, v, q[kStages], d_output[kStages];
  PerColumn numbers[kStages][2];  // the log_totals and the means
};

template <int kDepth>
__global__ void __launch_bounds__(kThreads, resident_blocks(kDepth, DK_BLOCKS))
    key_gradient_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Sweep sweep,
                        const __grid_constant__ Gradients gradients, Real* means) {
  auto& shared = shared_memory<KeySide<kDepth>>();
  Task<Side::keys> task(problem, sweep);
  if (!task.exists()) return;
#ifdef DK_RS
  const auto k = task.own_rows().load<kDepth>({problem.k, task.item, task.key_head}),
             v = task.own_rows().load<kDepth>({problem.v, task.item, task.key_head});
#else
  auto &k = shared.k, &v = shared.v;
  shared.k.fetch({problem.k, task.item, task.key_head}, task.gather_rows());
  shared.v.fetch({problem.v, task.item, task.key_head}, task.gather_rows());
#endif

  const Rows dk(gradients.dk, task.item, task.key_head), dv(gradients.dv, task.item, task.key_head);
  Sums<kDepth> key_sums, value_sums;
  task.own_rows().start<kDepth>(key_sums, sweep.pass.resumes, dk, 1 / problem.scale);
  task.own_rows().start<kDepth>(value_sums, sweep.pass.resumes, dv, 1);
  const bool fetches_mean = fetched_vector() >= kGroups;
  for (int head = task.head; head < task.head + sweep.sharers.value; ++head) {
    const Source q(problem.q, task.item, head), d_output(gradients.d_output, task.item, head);
    const Real* numbers = (fetches_mean ? means : problem.log_totals) + task.first_query(head);
    task.walk(
        task.own_part(), head,
        [&](int stage, const Gather& gather) {
          shared.q[stage].fetch(q, gather), shared.d_output[stage].fetch(d_output, gather);
          ampere::copy_vector<sizeof(Real)>(shared.numbers[stage][fetches_mean].place_of(looked_up_row()),
                                            numbers + gather.own, gather.own >= 0);
        },
        [&](int stage, auto fetch_next, auto hide) {
          Sums<kTile> scores, slopes;
          start_scores<kDepth>(scores, k, shared.q[stage], problem.allow_tf32);
          start_scores<kDepth>(slopes, v, shared.d_output[stage], problem.allow_tf32);
          fetch_next();
          differentiate_softmax(problem, scores, slopes, hide, shared.numbers[stage][0], shared.numbers[stage][1]);
          const Fragment<kTile> p = rounded<kTile>(scores), ds = rounded<kTile>(slopes);
          start_adding<kDepth>(value_sums, p, shared.d_output[stage], problem.allow_tf32);
          start_adding<kDepth>(key_sums, ds, shared.q[stage], problem.allow_tf32);
          await_products(value_sums, key_sums);
        });
  }
  task.own_rows().store<kDepth>(dk, rounded<kDepth>(key_sums, problem.scale));
  task.own_rows().store<kDepth>(dv, rounded<kDepth>(value_sums));
}

}  // namespace

void differentiate(Context& context, const Problem& problem, const Gradients& gradients) {
  Real* means = context.scratch<Real>(int64_t(problem.batch) * problem.heads * problem.queries);
  with_size<32, 128>(problem.depth, [&](auto depth) {
    constexpr int kDepth = decltype(depth)::value;
    for (const Pass& pass : passes_of(problem)) {
      launch_sweep<Side::queries, QuerySide<kDepth>>(context, query_gradient_kernel<kDepth>, problem, pass, gradients,
                                                     means);
      launch_sweep<Side::keys, KeySide<kDepth>>(context, key_gradient_kernel<kDepth>, problem, pass, gradients, means);
    }
  });
}

}  // namespace seqtrain::attention
