// Lays the live blocks out as product_hopper.cu reads them: gated, transposed if need be, and in the order of use.
//
// The output's block rows form groups, and the input's features panels of 64. A step is one group with one panel. Its
// units are the parts of its live blocks within the panel, and they lie side by side, so that one copy fetches them.
// A thread block packs one step.
#pragma once

#include "common.cuh"

namespace seqtrain::block_sparse {
namespace {

constexpr int kPanel = 64;
constexpr int kPackingThreads = 256;

template <int kBlockSize>
struct Grouping {
  static constexpr int kSize = kBlockSize;
  static constexpr int kRows = kSize == 128 ? 1 : kSize == 64 ? 2 : kSize == 32 ? 12 : 16;  // a group's most
  // Small blocks take longer to find than to multiply, so each of two warpgroups takes half of the rows. A problem with
  // few tiles fills only part of each half, to make more groups.
  static constexpr int kHalves = kSize <= 32 ? 2 : 1, kHalfRows = kRows / kHalves;
  static constexpr int kUnitDepth = lesser(kSize, kPanel), kAcross = kPanel / kUnitDepth;
  static constexpr int kUnitBytes = kSize * kUnitDepth * sizeof(Scalar);
  // A unit's rows are shuffled within each span, so that a thread's sums are a run of consecutive outputs.
  static constexpr int kSpan = lesser(kSize, 32), kRun = kSpan / 4;

  __device__ __forceinline__ static int output_of(int row) {
    return row / kSpan * kSpan + row % 8 / 2 * kRun + row % kSpan / 8 * 2 + row % 2;
  }
};

struct alignas(16) Step {
  uint64_t live;  // bit row * kAcross + column of each unit
  int64_t first_unit;
};

struct Schedule {
  Step* steps;  // (groups, panels)
  char* units;
  int* tiles_taken;  // starts at zero
  int groups, panels;
  int half_rows;  // in use
};

// Every step has room for the blocks of its layout, whatever the gates are.
template <typename Group>
__device__ __forceinline__ int64_t first_unit(const Product& product, int top, int bottom, int panel) {
  const auto before = [&](int output, int input) {
    return product.transposed ? product.layout.before(input, output) : product.layout.before(output, input);
  };
  const auto blocks_before = [&](int input) {
    return int64_t(before(top, product.input_blocks())) + before(bottom, input) - before(top, input);
  };
  if constexpr (Group::kSize > kPanel) return blocks_before(panel / 2) + blocks_before((panel + 1) / 2);
  return blocks_before(panel * Group::kAcross);
}

template <typename Group>
__global__ void __launch_bounds__(kPackingThreads)
    pack_kernel(const __grid_constant__ Product product, Schedule schedule) {
  constexpr int kSize = Group::kSize, kPlaces = Group::kRows * Group::kAcross, kVectors = Group::kUnitBytes / 16;
  __shared__ int blocks[kPlaces], count;
  await_previous_kernel();
  const int group = blockIdx.x / schedule.panels, panel = blockIdx.x % schedule.panels;
  const int rows = Group::kHalves * schedule.half_rows, top = group * rows,
            bottom = lesser(top + rows, product.output_blocks());
  const int64_t first = first_unit<Group>(product, top, bottom, panel);
  if (threadIdx.x < kWarp) {
    uint64_t live = 0;
#pragma unroll
    for (int round = 0; round < kPlaces; round += kWarp) {
      const int place = round + threadIdx.x;
      const int half = place / Group::kAcross / Group::kHalfRows, in_half = place / Group::kAcross % Group::kHalfRows;
      const int output = top + half * schedule.half_rows + in_half,
                input = panel * kPanel / kSize + place % Group::kAcross;
      const bool inside = in_half < schedule.half_rows && output < bottom && input < product.input_blocks();
      const int block = inside ? product.live_block(output, input) : kAbsent;
      live |= uint64_t(__ballot_sync(kAllLanes, block != kAbsent)) << round;
      if (block != kAbsent) blocks[__popcll(live & ((1ull << place) - 1))] = block;
    }
    if (threadIdx.x == 0) schedule.steps[blockIdx.x] = {live, first}, count = __popcll(live);
    if (threadIdx.x == 0 && blockIdx.x == 0) *schedule.tiles_taken = 0;
  }
  __syncthreads();

  using Vector = Pack<Scalar, kVector>;
  auto* packed = reinterpret_cast<Vector*>(schedule.units + first * Group::kUnitBytes);
#pragma unroll 2
  for (int i = threadIdx.x; i < count * kVectors; i += kPackingThreads) {
    // Within a unit: slices of depth 16, each as `packed_descriptor` describes it.
    const int block = blocks[i / kVectors], slice = i % kVectors / (2 * kSize), in_slice = i % (2 * kSize);
    const int output = Group::output_of(in_slice / 16 * 8 + in_slice % 8);
    const int input = panel * kPanel % kSize + slice * 16 + in_slice / 8 % 2 * 8;
    const Scalar* weight = static_cast<const Scalar*>(product.weight) + int64_t(block) * kSize * kSize;
    const Real gate = product.gate ? product.gate[block] : 1;
    if (product.transposed) {
      packed[i] = Vector::from([&](int k) { return gate * Real(weight[(input + k) * kSize + output]); });
    } else {
      const Vector values = Vector::load(weight + output * kSize + input);
      packed[i] = Vector::from([&](int k) { return gate * values[k]; });
    }
  }
}

// Makes at least as many groups as the rows need, and otherwise up to `wanted_groups`.
template <typename Group>
Schedule pack(Context& context, const Product& product, int wanted_groups) {
  const int rows = product.output_blocks(),
            halves = Group::kHalves * greater(ceil_div(rows, Group::kRows), wanted_groups);
  const int half_rows = Group::kHalves > 1 ? ceil_div(rows, halves) : Group::kHalfRows;
  const int groups = ceil_div(rows, Group::kHalves * half_rows), panels = ceil_div(product.input.width, kPanel);
  const int64_t steps = int64_t(groups) * panels,
                elements = int64_t(product.layout.blocks) * Group::kSize * Group::kSize;
  // One allocation, since each takes the host a microsecond or two.
  char* units = context.scratch<char>(elements * sizeof(Scalar) + (steps + 1) * sizeof(Step));
  auto* table = reinterpret_cast<Step*>(units + elements * sizeof(Scalar));
  const Schedule schedule{table, units, reinterpret_cast<int*>(table + steps), groups, panels, half_rows};
  launch(context, pack_kernel<Group>, {steps, kPackingThreads}, product, schedule);
  return schedule;
}

}  // namespace
}  // namespace seqtrain::block_sparse
