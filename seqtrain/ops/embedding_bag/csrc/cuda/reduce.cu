// The reduction of kernels.h: totals[s] = sum over segment s's terms of coefficient * sources[source], or a maximum,
// and for each term dot(sources[source], partners[id(s)]).
//
// A group of lanes walks one column slice of one chunk of terms (plan.cuh), and writes a total whenever the segment
// changes. So the work is even, however long the segments are. Blocks run slice by slice. A second kernel merges the
// pieces of the segments that were cut and writes the empty segments' zeros, so each row is written once. A third sums
// the slices' dot products.
#include "columns.cuh"
#include "plan.cuh"

namespace seqtrain::embedding_bag {
namespace {

// Sets the limit on registers: 64 for the usual sum, 80 with dot products, and otherwise 128.
constexpr int resident_blocks(Combine combine, bool dots, bool aligned) {
  return aligned && combine == Combine::sum ? (dots ? 3 : 4) : 2;
}
constexpr int kMergingBlocksPerMultiprocessor = 4;
constexpr int kZeroedBytesPerWarp = 16384;

// Each run of kBatch lanes holds a batch of terms, one in each lane.
template <typename T>
__device__ __forceinline__ T of_term(T own, int k) {
  return __shfl_sync(kAllLanes, own, k, kBatch);
}

// Gives each lane the group's sum of values[lane % kBatch]. Halving what a lane holds as it goes saves most shuffles.
__device__ __forceinline__ Real sum_for_own_term(Real (&values)[kBatch], int lanes) {
#pragma unroll
  for (int distance = 1; distance < kBatch; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int k = 0; k < kBatch; k += 2 * distance) {
      const Real low = values[k], high = values[k + distance];
      values[k] = select(upper, high, low) + __shfl_xor_sync(kAllLanes, select(upper, low, high), distance);
    }
  }
#pragma unroll
  for (int distance = kBatch; distance < kWarp; distance *= 2) {
    if (distance < lanes) values[0] += __shfl_xor_sync(kAllLanes, values[0], distance);
  }
  return values[0];
}

// The totals of the segment that a group is in.
template <Combine kCombine, bool kAligned>
struct OpenSegment {
  int segment;
  Total<kCombine> totals[kVector];

  __device__ __forceinline__ explicit OpenSegment(int first) : segment(first) {
#pragma unroll
    for (int j = 0; j < kVector; ++j) totals[j] = Total<kCombine>::empty();
  }

  // Without a branch, around which the compiler would copy every total.
  __device__ __forceinline__ void move_to(int next) {
#pragma unroll
    for (int j = 0; j < kVector; ++j) totals[j].clear_if(next != segment);
    segment = next;
  }

  __device__ __forceinline__ void close(const Reduction& job, const Plan& plan, const Columns<kAligned>& columns,
                                        int chunk, int cut_segment) const {
    if (segment == job.terms.segments || !job.totals) return;
    if (segment == cut_segment) {
      columns.for_each([&](int j) { *columns.at(static_cast<Total<kCombine>*>(plan.pieces), chunk, j) = totals[j]; });
      return;
    }
    columns.store(job.totals, segment, [&](int j) { return totals[j].value; });
    if constexpr (kCombine == Combine::max) {
      columns.for_each([&](int j) { *columns.at(job.winners, segment, j) = totals[j].winner; });
    }
  }
};

template <Combine kCombine, bool kDots, bool kAligned>
__global__ void __launch_bounds__(kThreads, resident_blocks(kCombine, kDots, kAligned))
    reduce_kernel(Reduction job, Plan plan) {
  using Values = typename Columns<kAligned>::Values;
  await_previous_kernel();
  const Terms& terms = job.terms;
  const int slice = blockIdx.x / plan.blocks_per_slice, lane = threadIdx.x & (plan.lanes - 1);
  const int chunk = (int64_t(blockIdx.x % plan.blocks_per_slice) * kThreads + threadIdx.x) >> (__ffs(plan.lanes) - 1);
  const Columns<kAligned> columns(job.dim, slice, plan.lanes, lane);

  const int marked = plan.marked(terms, chunk);
  const bool continues = plan.marked(terms, chunk - 1) == marked, goes_on = plan.marked(terms, chunk + 1) == marked;
  const int cut_segment = continues || goes_on ? marked : kNone;
  if (slice == 0 && lane == 0 && goes_on && !continues && marked != kNone && marked != terms.segments && job.totals) {
    plan.list_merges(job, marked, chunk);
  }
  const int edge = plan.chunk_start(terms, chunk + lane % 2), begin = of_term(edge, 0), end = of_term(edge, 1);
  const auto fetch = [&](int i) { return i < end ? terms.data[i] : Term{terms.segments, kNone, kNone, 0}; };

  OpenSegment<kCombine, kAligned> current(terms.segments);
  Values partner{};
  int index = begin + lane % kBatch;
  Term next = fetch(index);
  // A group that has finished goes on with terms that do nothing, as the shuffles need the whole warp.
  while (__any_sync(kAllLanes, index < end)) {
    const Term own = next;
    const int own_partner = kDots && own.segment != terms.segments ? int(terms.id(own.segment)) : kNone;
    next = fetch(index += kBatch);

    // All of the batch's loads come before its first use.
    int segments[kBatch];
    Values values[kBatch], partners[kBatch];
    unsigned won[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int source = of_term(own.source, k);
      segments[k] = of_term(own.segment, k);
      values[k] = columns.template load<false>(job.sources, source, source != kNone);
      if constexpr (kDots) {
        const int row = of_term(own_partner, k);
        const bool opens = segments[k] != (k ? segments[k - 1] : current.segment);
        partners[k] = columns.template load<true>(job.partners, row, opens && row != kNone);
      }
      if constexpr (kCombine == Combine::sum_of_won) {
        const int position = of_term(own.position, k);
        columns.for_each(
            [&](int j) { won[k] |= (source != kNone && *columns.at(job.winners, source, j) == position) << j; });
      }
    }

    Real dots[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const Real coefficient = of_term(own.coefficient, k);
      const int candidate = kCombine == Combine::max ? of_term(own.source == kNone ? kNone : own.position, k) : kNone;
      const bool opens = segments[k] != current.segment;
      if (opens) current.close(job, plan, columns, chunk, cut_segment);
      if constexpr (kDots) replace_if(opens, partner, partners[k]);
      current.move_to(segments[k]);
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        if constexpr (kCombine == Combine::sum) {
          current.totals[j].value += coefficient * values[k][j];
        } else if constexpr (kCombine == Combine::max) {
          if (candidate != kNone) current.totals[j].follow_with({values[k][j], candidate});
        } else {
          if (won[k] >> j & 1) current.totals[j].value += values[k][j];
        }
        if constexpr (kDots) dots[k] += values[k][j] * partner[j];
      }
    }

    if constexpr (kDots) {
      const Real dot = sum_for_own_term(dots, plan.lanes);
      if (lane < kBatch && own.position != kNone) {
        plan.dots[int64_t(slice) * terms.count + own.position] = own.source == kNone ? 0 : dot;
      }
    }
  }
  current.close(job, plan, columns, chunk, cut_segment);
}

template <typename Piece>
__device__ __forceinline__ void merge_pieces(const Reduction& job, const Plan& plan, const Merge& task) {
  __shared__ Piece by_way[kThreads];
  const int width = kThreads / task.ways, way = threadIdx.x / width, column = task.first_column + threadIdx.x % width;
  Piece total = Piece::empty();
  if (column < job.dim) {
    const Piece* pieces = static_cast<const Piece*>(plan.pieces) + int64_t(task.first_chunk) * job.dim + column;
#pragma unroll 8
    for (int piece = way; piece < task.pieces; piece += task.ways) total.merge(pieces[int64_t(piece) * job.dim]);
  }
  by_way[threadIdx.x] = total;
  __syncthreads();
  if (way == 0 && column < job.dim) {
    for (int other = 1; other < task.ways; ++other) total.merge(by_way[threadIdx.x + other * width]);
    const int64_t element = int64_t(task.segment) * job.dim + column;
    static_cast<Scalar*>(job.totals)[element] = Scalar(total.value);
    if constexpr (std::is_same_v<Piece, Maximum>) job.winners[element] = total.winner;
  }
  __syncthreads();
}

// A warp writes the empty ones among `span` <= kWarp segments.
template <bool kAligned>
__device__ __forceinline__ void zero_empty_segments(const Reduction& job, int first, int span) {
  const int lane = threadIdx.x % kWarp, slices = ceil_div(job.dim, kWarp * kVector);
  const bool is_empty = lane < span && first + lane < job.terms.segments && !job.terms.occupied[first + lane];
  for (unsigned left = __ballot_sync(kAllLanes, is_empty); left; left &= left - 1) {
    const int segment = first + __ffs(left) - 1;
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice) {
      const Columns<kAligned> columns(job.dim, slice, kWarp, lane);
      columns.store(job.totals, segment, [](int) { return Real(0); });
      if (job.combine == Combine::max) columns.for_each([&](int j) { *columns.at(job.winners, segment, j) = kNone; });
    }
  }
}

// Merging waits on memory and zeroing fills its bandwidth, so the two share a launch.
template <typename Piece, bool kAligned>
__global__ void __launch_bounds__(kThreads) finish_kernel(Reduction job, Plan plan, int merging_blocks, int span) {
  await_previous_kernel();
  const int block = blockIdx.x;
  if (block >= merging_blocks) {
    zero_empty_segments<kAligned>(job, ((block - merging_blocks) * (kThreads / kWarp) + threadIdx.x / kWarp) * span,
                                  span);
    return;
  }
  const int tasks = *job.terms.merge_count;
  for (int task = block; task < tasks; task += merging_blocks) merge_pieces<Piece>(job, plan, Merge(plan.merges[task]));
}

__global__ void __launch_bounds__(kThreads) d_weights_kernel(Reduction job, Plan plan) {
  await_previous_kernel();
  const int position = blockIdx.x * kThreads + threadIdx.x;
  if (position >= job.terms.count) return;
  Real dot = 0;
  for (int slice = 0; slice < plan.slices; ++slice) dot += plan.dots[int64_t(slice) * job.terms.count + position];
  static_cast<Scalar*>(job.d_weights)[position] = Scalar(job.terms.shares ? dot * job.terms.shares[position] : dot);
}

template <typename Piece, bool kAligned>
void finish(Context& context, const Reduction& job, const Plan& plan) {
  const int merging = lesser<int64_t>(plan.most_merges(job.dim), kMergingBlocksPerMultiprocessor * multiprocessors());
  const int span = clamped<int64_t>(kZeroedBytesPerWarp / (job.dim * sizeof(Scalar)), 1, kWarp);
  const int64_t zeroing = job.terms.occupied ? ceil_div(job.terms.segments, span * (kThreads / kWarp)) : 0;
  launch(context, finish_kernel<Piece, kAligned>, {merging + zeroing, kThreads}, job, plan, merging, span);
}

template <Combine kCombine, bool kDots>
void run(Context& context, Reduction job) {
  if (!job.terms.merge_count) {
    job.terms.merge_count = context.scratch<int>(1);
    check(cudaMemsetAsync(job.terms.merge_count, 0, sizeof(int), stream_of(context)));
  }
  Plan plan(job);
  if (job.totals) {
    plan.pieces = context.scratch<Total<kCombine>>(int64_t(plan.chunks) * job.dim);
    plan.merges = context.scratch<Merge>(plan.most_merges(job.dim));
  }
  const bool dots_are_final = !kHalfPrecision && plan.slices == 1 && !job.terms.shares;
  if (kDots) {
    plan.dots = dots_are_final ? static_cast<Real*>(job.d_weights)
                               : context.scratch<Real>(int64_t(plan.slices) * job.terms.count);
  }
  with_constant(job.dim % kVector == 0, [&](auto aligned) {
    constexpr bool kAligned = decltype(aligned)::value;
    launch(context, reduce_kernel<kCombine, kDots, kAligned>, {int64_t(plan.slices) * plan.blocks_per_slice, kThreads},
           job, plan);
    if (job.totals) finish<Total<kCombine>, kAligned>(context, job, plan);
  });
  if (kDots && !dots_are_final)
    launch(context, d_weights_kernel, {ceil_div(job.terms.count, kThreads), kThreads}, job, plan);
}

}  // namespace

void reduce(Context& context, const Reduction& job) {
  if (job.combine == Combine::max) return run<Combine::max, false>(context, job);
  if (job.combine == Combine::sum_of_won) return run<Combine::sum_of_won, false>(context, job);
  job.d_weights ? run<Combine::sum, true>(context, job) : run<Combine::sum, false>(context, job);
}

}  // namespace seqtrain::embedding_bag
