// The gradients of kernels.h. One kernel takes tiles of queries through their keys for dq, and another tiles of keys
// through their queries for dk and dv. Both compute p and ds afresh. So every sum stays in one thread block's
// registers: there is no atomic addition and no float32 copy of dq, and the result is always repeatable.
#include "sweep.cuh"

namespace seqtrain::attention {
namespace {

// Turns a step's scores into p, and its d_output . v into ds. The last two give each value's query's log_total, and
// its mean of d_output . v under p, which is d_output . output.
template <typename Hide, typename LogTotal, typename Mean>
__device__ __forceinline__ void differentiate_softmax(const Problem& problem, Sums<kTile>& scores, Sums<kTile>& slopes,
                                                      Hide hide, LogTotal log_total, Mean mean) {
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
  Tile<kDepth> q, d_output, kv[kStages][2];
  Arrival arrivals[kStages];
};

// The first pass writes `means`, which is (batch, heads, queries).
template <int kDepth>
__global__ void __launch_bounds__(kThreads, resident_blocks(kDepth, 4))
    query_gradient_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Sweep sweep,
                          const __grid_constant__ Gradients gradients, Real* means) {
  auto& shared = shared_memory<QuerySide<kDepth>>();
  Task<Side::queries> task(problem, sweep, shared.arrivals);
  if (!task.exists()) return;
  const Gather queries = task.gather_rows();
  shared.q.fetch({problem.q, task.item, task.head}, queries);
  shared.d_output.fetch({gradients.d_output, task.item, task.head}, queries);

  const Rows dq(gradients.dq, task.item, task.head);
  const OwnRows own = task.own_rows();
  Real own_log_totals[2] = {}, own_means[2] = {};
  const auto find_means = [&] {
    const int64_t first = task.first_query(task.head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (own.indices[half] < 0) continue;
      own_log_totals[half] = problem.log_totals[first + own.indices[half]];
      if (sweep.pass.resumes) own_means[half] = means[first + own.indices[half]];
    }
    if (sweep.pass.resumes) return;
    own.add_products<kDepth>(own_means, {gradients.d_output, task.item, task.head},
                             {problem.output, task.item, task.head});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own_means[half] = sum_across(own_means[half], 4);
      if (own.indices[half] >= 0 && own_column() == 0) means[first + own.indices[half]] = own_means[half];
    }
  };

  Sums<kDepth> sums;
  own.start<kDepth>(sums, sweep.pass.resumes, dq, 1 / problem.scale);
  for (int part = 0; part < sweep.pass.count; ++part) {
    task.walk(
        shared.kv, part, task.head, [](int, int) {},
        [&] {
          if (part == 0) find_means();
        },
        [&](int stage, auto fetch_next, auto hide) {
          Sums<kTile> scores, slopes;
          start_scores<kDepth>(scores, shared.q, shared.kv[stage][0], problem.allow_tf32);
          start_scores<kDepth>(slopes, shared.d_output, shared.kv[stage][1], problem.allow_tf32);
          fetch_next();
          differentiate_softmax(
              problem, scores, slopes, hide, [&](int i) { return own_log_totals[half_of(i)]; },
              [&](int i) { return own_means[half_of(i)]; });
          start_adding<kDepth>(sums, rounded<kTile>(slopes), shared.kv[stage][0], problem.allow_tf32);
          await_products(sums);
        });
  }
  task.own_rows().store<kDepth>(dq, rounded<kDepth>(sums, problem.scale));
}

// The log_totals and means of a step's queries. Each thread fetches one number, for the row that it looked up, and a
// reader gets a row's of all groups at once. Which of the two comes first alternates, to spread the reads over banks.
struct QueryNumbers {
  Pack<Real, kGroups> by_row[kGroup][2];

  __device__ __forceinline__ static int place_of(bool mean, unsigned row) { return mean ^ (row / 4 % 2); }
  __device__ __forceinline__ static bool fetches_mean() { return place_of(fetched_vector() / kGroups, fetched_row()); }
  __device__ __forceinline__ Real* fetched() { return reinterpret_cast<Real*>(by_row) + threadIdx.x; }

  // For a thread's i-th value.
  __device__ __forceinline__ Real get(bool mean, int i) const {
    const auto numbers = by_row[own_column() + column_of(i) % kGroup][place_of(mean, own_column())];
    return numbers[column_of(i) / kGroup];
  }
};

template <int kDepth>
struct KeySide {
  Tile<kDepth> k, v, queries[kStages][2];  // q and d_output
  QueryNumbers numbers[kStages];
  Arrival arrivals[kStages];
};

template <int kDepth>
__global__ void __launch_bounds__(kThreads, resident_blocks(kDepth, 3))
    key_gradient_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Sweep sweep,
                        const __grid_constant__ Gradients gradients, Real* means) {
  auto& shared = shared_memory<KeySide<kDepth>>();
  Task<Side::keys> task(problem, sweep, shared.arrivals);
  if (!task.exists()) return;
  const Gather keys = task.gather_rows();
  shared.k.fetch({problem.k, task.item, task.key_head}, keys);
  shared.v.fetch({problem.v, task.item, task.key_head}, keys);

  const Rows dk(gradients.dk, task.item, task.key_head), dv(gradients.dv, task.item, task.key_head);
  Sums<kDepth> key_sums, value_sums;
  task.own_rows().start<kDepth>(key_sums, sweep.pass.resumes, dk, 1 / problem.scale);
  task.own_rows().start<kDepth>(value_sums, sweep.pass.resumes, dv, 1);
  for (int head = task.head; head < task.head + sweep.sharers.value; ++head) {
    const Real* numbers = (QueryNumbers::fetches_mean() ? means : problem.log_totals) + task.first_query(head);
    asm("" : "+l"(numbers));  // as in Source
    task.walk(
        shared.queries, task.own_part(), head,
        [&](int stage, int query) {
          ampere::copy_vector<sizeof(Real)>(shared.numbers[stage].fetched(), numbers + query, query >= 0);
        },
        [] {},
        [&](int stage, auto fetch_next, auto hide) {
          Sums<kTile> scores, slopes;
          start_scores<kDepth>(scores, shared.k, shared.queries[stage][0], problem.allow_tf32);
          start_scores<kDepth>(slopes, shared.v, shared.queries[stage][1], problem.allow_tf32);
          fetch_next();
          differentiate_softmax(
              problem, scores, slopes, hide, [&](int i) { return shared.numbers[stage].get(false, i); },
              [&](int i) { return shared.numbers[stage].get(true, i); });
          const Fragment<kTile> p = rounded<kTile>(scores), ds = rounded<kTile>(slopes);
          start_adding<kDepth>(value_sums, p, shared.queries[stage][1], problem.allow_tf32);
          start_adding<kDepth>(key_sums, ds, shared.queries[stage][0], problem.allow_tf32);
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
      launch_sweep<Side::queries, QuerySide<kDepth>>(context, query_gradient_kernel<kDepth>, problem, pass,
                                                     {problem.k, problem.v}, gradients, means);
      launch_sweep<Side::keys, KeySide<kDepth>>(context, key_gradient_kernel<kDepth>, problem, pass,
                                                {problem.q, gradients.d_output}, gradients, means);
    }
  });
}

}  // namespace seqtrain::attention
