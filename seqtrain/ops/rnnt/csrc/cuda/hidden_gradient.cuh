// Takes a chunk's gradient of `hidden` back through dropout and activation, to g(t, u), and sums it both ways:
//
//   d_encoder[t] += sum over u of g(t, u)        d_predictor[u] += sum over t of g(t, u)
//
// A block owns 8 frames by a slice of units and reads their rows once, its warps taking positions in turn. It finishes
// the first sum, and leaves its share of the second in place of the first row that it read for that position. A block
// per position then collects those. Every sum has one owner and a fixed order, so results repeat bit for bit.
#pragma once

#include "cuda/ampere.cuh"
#include "hidden.cuh"

namespace seqtrain::rnnt {
namespace {

constexpr int kGroupFrames = 8;
constexpr int kLaneUnits = kHalfPrecision ? 4 : 2;
constexpr int kSliceUnits = kWarp * kLaneUnits;
constexpr int kSumWarps = 4;
using LaneScalars = Pack<Scalar, kLaneUnits>;
using LaneReals = Pack<Real, kLaneUnits>;

// The positions of one frame that lie in the chunk. Position u is in row `origin + u`.
struct FrameRows {
  int begin = 0, end = 0, origin = 0;

  FrameRows() = default;
  __device__ FrameRows(const Batch& batch, const CellList& list, int64_t first, int count, int item, int t) {
    if (t >= batch.frames) return;
    const Span span = list.spans[item * batch.frames + t];
    const int64_t wide_origin = list.starts[item * batch.frames + t] - first - span.begin;
    const int64_t low = greater<int64_t>(span.begin, -wide_origin),
                  high = lesser<int64_t>(span.end, count - wide_origin);
    if (low < high) begin = int(low), end = int(high), origin = int(wide_origin);
  }

  __device__ bool holds(int u) const { return begin <= u && u < end; }
};

// A warp's positions on their way from global memory. Lane 4f + q copies a quarter of frame f's row.
struct PositionQueue {
  static constexpr int kSlots = sizeof(LaneScalars) == 8 ? 4 : 2;
  struct alignas(16) Slot {
    LaneScalars incoming[kGroupFrames][kWarp];  // zeros in the frames that lack the position
    LaneScalars predicted[kWarp];
  } slots[kSlots];

  // `row` is null if this lane's frame lacks the position, and `predicted` if all do. Both have `units` left.
  __device__ __forceinline__ void fetch(int turn, const Scalar* row, const Scalar* predicted, int units,
                                        const Scalar* anywhere) {
    const int lane = threadIdx.x % kWarp;
    Slot& slot = slots[turn % kSlots];
    const auto copy = [&](LaneScalars* destination, const Scalar* source, int unit) {
      const bool exists = source && unit < units;
      ampere::copy_vector(reinterpret_cast<Scalar*>(destination) + unit, exists ? source + unit : anywhere, exists);
    };
#pragma unroll
    for (int unit = 0; unit < kSliceUnits; unit += 4 * kVector)
      copy(slot.incoming[lane / 4], row, unit + lane % 4 * kVector);
    if (lane * kVector < kSliceUnits) copy(slot.predicted, predicted, lane * kVector);
    ampere::commit_copies();
  }

  // Waits for the oldest fetch. The slot of the one before it is free again afterwards.
  __device__ __forceinline__ const Slot& take(int turn) const {
    ampere::await_copies<kSlots - 2>();
    __syncwarp();
    return slots[turn % kSlots];
  }
};

template <bool kRelu, bool kDropout>
__global__ void __launch_bounds__(kSumWarps* kWarp, 5)
    frame_sum_kernel(Batch batch, Joint joint, CellList list, Chunk chunk, const Row* rows, Scalar* d_hidden,
                     Real* d_encoder) {
  __shared__ union {
    PositionQueue queue;
    LaneReals sums[kGroupFrames][kWarp];
  } warps[kSumWarps];
  await_previous_kernel();
  const int count = chunk.rows();
  if (count == 0) return;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0), lane = threadIdx.x % kWarp;
  const int groups = ceil_div(batch.frames, kGroupFrames), slices = ceil_div(joint.hidden, kSliceUnits);
  // With one hypothesis the rows are in order of frame, which narrows the groups to visit at both ends.
  const auto group_of = [&](const Row& row, int otherwise) {
    return row.item / batch.hypotheses * groups + (batch.hypotheses == 1 ? row.t / kGroupFrames : otherwise);
  };
  const int first_group = group_of(rows[0], 0),
            tasks = (group_of(rows[count - 1], groups - 1) + 1 - first_group) * slices;
  const DropoutKeys keys(kDropout ? joint.seed : nullptr);

  for (int task = blockIdx.x; task < tasks; task += gridDim.x) {
    const int group = first_group + task / slices, utterance = group / groups, first_t = group % groups * kGroupFrames;
    const int first_unit = task % slices * kSliceUnits, column = first_unit + lane * kLaneUnits;
    const bool owns = column < joint.hidden;
    const int64_t first_frame = int64_t(utterance) * batch.frames + first_t;
    const UnitMask<kDropout, kLaneUnits> mask(joint, keys, column);
    Real sums[kGroupFrames][kLaneUnits] = {};
    bool any = false;

    for (int item = utterance * batch.hypotheses; item < (utterance + 1) * batch.hypotheses; ++item) {
      const FrameRows own(batch, list, chunk.first, count, item, first_t + lane / 4);
      const int end = __reduce_max_sync(kAllLanes, own.end);
      if (end == 0) continue;
      any = true;
      const int begin = __reduce_min_sync(kAllLanes, own.end ? own.begin : end);
      const uint32_t own_key = keys.frame(item, first_t + lane / 4);
      uint32_t frame_keys[kGroupFrames];
      LaneScalars encoded[kGroupFrames] = {};
      const unsigned present = __ballot_sync(kAllLanes, own.end > 0);
      const Scalar* encoder = static_cast<const Scalar*>(joint.encoder) + first_frame * joint.hidden + column;
#pragma unroll
      for (int f = 0; f < kGroupFrames; ++f) {
        frame_keys[f] = kDropout ? __shfl_sync(kAllLanes, own_key, 4 * f) : 0;
        if (owns && present >> 4 * f & 1) encoded[f] = LaneScalars::load(encoder + f * joint.hidden);
      }

      const Scalar* predictor =
          static_cast<const Scalar*>(joint.predictor) + int64_t(item) * batch.positions * joint.hidden + first_unit;
      PositionQueue& queue = warps[warp].queue;
      const auto position = [&](int turn) { return begin + warp + turn * kSumWarps; };
      const auto fetch = [&](int turn) {
        const int u = position(turn);
        queue.fetch(turn, own.holds(u) ? d_hidden + int64_t(own.origin + u) * joint.hidden + first_unit : nullptr,
                    u < end ? predictor + int64_t(u) * joint.hidden : nullptr, joint.hidden - first_unit, d_hidden);
      };
      for (int turn = 0; turn < PositionQueue::kSlots - 1; ++turn) fetch(turn);
      for (int turn = 0; position(turn) < end; ++turn) {
        const auto& slot = queue.take(turn);
        fetch(turn + PositionQueue::kSlots - 1);
        const int u = position(turn);
        const unsigned holders = __ballot_sync(kAllLanes, own.holds(u));
        if (holders == 0) continue;
        const LaneScalars predicted = slot.predicted[lane];
        const uint32_t position_key = keys.position(item, u);
        Real share[kLaneUnits] = {};
#pragma unroll
        for (int f = 0; f < kGroupFrames; ++f) {
          const LaneScalars kept = mask(slot.incoming[f][lane], frame_keys[f] ^ position_key);
          const LaneReals terms = through_activation<kRelu>(kept, encoded[f], predicted);
#pragma unroll
          for (int j = 0; j < kLaneUnits; ++j) {
            sums[f][j] += terms[j];
            share[j] += terms[j];
          }
        }
        const int64_t first_read = __shfl_sync(kAllLanes, own.origin + u, __ffs(holders) - 1);
        if (owns)
          LaneScalars::from([&](int j) { return share[j]; }).store(d_hidden + first_read * joint.hidden + column);
      }
      ampere::await_copies<0>();
      __syncwarp();
    }

    if (!any) continue;
#pragma unroll
    for (int f = 0; f < kGroupFrames; ++f)
      warps[warp].sums[f][lane] = LaneReals::from([&](int j) { return sums[f][j]; });
    __syncthreads();
    for (int f = warp; owns && f < kGroupFrames && first_t + f < batch.frames; f += kSumWarps) {
      Real total[kLaneUnits] = {};
#pragma unroll
      for (int other = 0; other < kSumWarps; ++other) {
        const LaneReals part = warps[other].sums[f][lane];
#pragma unroll
        for (int j = 0; j < kLaneUnits; ++j) total[j] += part[j];
      }
      add_in_memory<kLaneUnits>(d_encoder + (first_frame + f) * joint.hidden + column, total);
    }
    __syncthreads();
  }
}

// Threads first take a frame each, to find the rows that hold the groups' shares, and then take units.
__global__ void __launch_bounds__(kGroupFrames* kWarp)
    position_sum_kernel(Batch batch, int hidden, CellList list, Chunk chunk, const Row* rows, const Scalar* d_hidden,
                        Real* d_predictor) {
  constexpr int kThreads = kGroupFrames * kWarp, kInFlight = 4;
  __shared__ int share_rows[kWarp];  // of each group, or -1
  await_previous_kernel();
  const int count = chunk.rows();
  if (count == 0) return;
  const int lane = threadIdx.x % kWarp;
  const Row first = rows[0], last = rows[count - 1];

  for (int task = blockIdx.x; task < (last.item + 1 - first.item) * batch.positions; task += gridDim.x) {
    const int item = first.item + task / batch.positions, u = task % batch.positions;
    const int end_t = item == last.item ? last.t + 1 : batch.frames;
    for (int t = item == first.item ? first.t / kGroupFrames * kGroupFrames : 0; t < end_t; t += kThreads) {
      const FrameRows own(batch, list, chunk.first, count, item, t + threadIdx.x);
      const unsigned holders = __ballot_sync(kAllLanes, own.holds(u));
      const unsigned in_group = holders & ((1u << kGroupFrames) - 1) << lane / kGroupFrames * kGroupFrames;
      const int row = __shfl_sync(kAllLanes, own.origin + u, __ffs(in_group) - 1);
      __syncthreads();
      if (lane % kGroupFrames == 0) share_rows[threadIdx.x / kGroupFrames] = in_group ? row : -1;
      __syncthreads();
      const unsigned groups = __ballot_sync(kAllLanes, share_rows[lane] >= 0);
      for (int column = threadIdx.x * kLaneUnits; groups && column < hidden; column += kThreads * kLaneUnits) {
        Real sums[kLaneUnits] = {};
        for (unsigned left = groups; left;) {
          // Past the last share, the first is read again and not counted, which keeps the loads unconditional.
          LaneScalars shares[kInFlight];
          const int counted = __popc(left);
#pragma unroll
          for (int i = 0; i < kInFlight; ++i, left &= left - 1) {
            shares[i] =
                LaneScalars::load(d_hidden + int64_t(share_rows[__ffs(left ? left : groups) - 1]) * hidden + column);
          }
#pragma unroll
          for (int i = 0; i < kInFlight * kLaneUnits; ++i) {
            sums[i % kLaneUnits] += i / kLaneUnits < counted ? shares[i / kLaneUnits][i % kLaneUnits] : 0;
          }
        }
        add_in_memory<kLaneUnits>(d_predictor + (int64_t(item) * batch.positions + u) * hidden + column, sums);
      }
    }
  }
}

// Destroys `d_hidden`. The sums lack dropout's scale.
void sum_hidden_gradient(Context& context, const Batch& batch, const Joint& joint, const CellList& list, Chunk chunk,
                         const Row* rows, Scalar* d_hidden, Real* d_encoder, Real* d_predictor) {
  const Grid grid{multiprocessors() * 16, kSumWarps * kWarp};
  with_joint_kind(joint, [&](auto relu, auto dropout) {
    launch(context, frame_sum_kernel<decltype(relu)::value, decltype(dropout)::value>, grid, batch, joint, list, chunk,
           rows, d_hidden, d_encoder);
  });
  launch(context, position_sum_kernel, {multiprocessors() * 8, kGroupFrames * kWarp}, batch, joint.hidden, list, chunk,
         rows, d_hidden, d_predictor);
}

}  // namespace
}  // namespace seqtrain::rnnt
