// y = x W^T and dx = dy W (see kernels.h) for 16-bit types on Hopper.
//
// A tile is some tokens by a whole group of block rows (see packing.cuh), which share each panel of x. Thread blocks
// are persistent and claim tiles in order, which evens out any layout and keeps the tokens in use within L2. One warp
// feeds a ring of steps, which take only as much room as their live units need. Two warpgroups multiply, and branch
// past the absent units. Each takes half of the tokens or, where those branches would set the pace, half of the rows.
#include "common.cuh"

#if SEQTRAIN_USES_WGMMA
#include "cuda/hopper.cuh"
#include "packing.cuh"

namespace seqtrain::block_sparse {
namespace {

using namespace hopper;

constexpr int kConsumers = 2;
constexpr int kBandTokens = 64, kBandBytes = kBandTokens * kPanel * sizeof(Scalar);  // of one instruction
constexpr int kSlots = 16;
constexpr int kRingBytes = 224 * 1024, kStepAlignment = 1024;
constexpr int kNoTile = -1;
constexpr uint32_t kNoInput = 1;  // a step is aligned

template <int kSize, bool kFeaturesFirst>
struct Plan : Grouping<kSize> {
  static constexpr bool kFirst = kFeaturesFirst;
  static constexpr bool kSplitsRows = kSize == 16;
  static constexpr int kTokens = kSize >= 64 ? 256 : 128, kPanelBytes = kTokens / kBandTokens * kBandBytes;
  // A warpgroup's:
  static constexpr int kBands = kTokens / kBandTokens / (kSplitsRows ? 1 : kConsumers);
  static constexpr int kOwnRows = Grouping<kSize>::kRows / (kSplitsRows ? kConsumers : 1);
  static constexpr int kOwnPlaces = kOwnRows * Grouping<kSize>::kAcross;
  static constexpr int kBoxTokens = kFirst ? kBandTokens : kTokens;
};

// A step to multiply, as one warpgroup sees it, or with `input` at kNoInput the end of a tile.
struct alignas(16) Message {
  uint32_t live, input, units;
  int tile;
};

struct Ring {
  char bytes[kRingBytes];
  Message messages[kSlots][kConsumers];
  Barrier full[kSlots], empty[kSlots];
};

// The feeding warp's account of the ring. Positions count on past the ring's end, and may overflow.
class Feeder {
 public:
  __device__ __forceinline__ explicit Feeder(Ring& ring) : ring_(ring) {}

  struct Room {
    int slot;
    uint32_t address;
  };

  // Waits until the warpgroups are done with the next slot and the next `bytes`.
  __device__ __forceinline__ Room claim(int bytes) {
    if (offset_ + bytes > kRingBytes) position_ += kRingBytes - offset_, offset_ = 0;
    for (; released_ != issued_; ++released_) {
      const unsigned oldest = uniform(threadIdx.x % kWarp == released_ % kSlots ? own_slots_position_ : 0);
      if (issued_ - released_ < kSlots && position_ + bytes - oldest <= kRingBytes) break;
      ring_.empty[released_ % kSlots].wait(released_ / kSlots % 2);
    }
    const Room room{int(issued_++ % kSlots), shared_address(ring_.bytes) + offset_};
    if (threadIdx.x % kWarp == room.slot) own_slots_position_ = position_;
    position_ += bytes, offset_ += bytes;
    return room;
  }

  __device__ __forceinline__ void end_tile(int tile) {
    const int slot = claim(0).slot;
    if (elected()) {
      for (Message& message : ring_.messages[slot]) message = {0, kNoInput, 0, tile};
      ring_.full[slot].arrive();
    }
    __syncwarp();
  }

 private:
  Ring& ring_;
  unsigned issued_ = 0, released_ = 0, position_ = 0, offset_ = 0;
  unsigned own_slots_position_ = 0;  // lane i remembers slot i's
};

template <typename Plan>
__device__ __forceinline__ void feed_step(Ring& ring, Feeder& feeder, const CUtensorMap& input, const char* units,
                                          uint64_t live, int token, int panel) {
  const int unit_bytes = __popcll(live) * Plan::kUnitBytes;
  const auto [slot, address] = feeder.claim(Plan::kPanelBytes + round_up<unsigned>(unit_bytes, kStepAlignment));
  if (elected()) {
    const uint32_t packed = address + Plan::kPanelBytes, low = live & ((1ull << Plan::kOwnPlaces) - 1);
    ring.messages[slot][0] = {low, address, packed};
    ring.messages[slot][1] = Plan::kSplitsRows ? Message{uint32_t(live >> Plan::kOwnPlaces), address,
                                                         packed + __popc(low) * Plan::kUnitBytes}
                                               : Message{low, address + Plan::kBands * kBandBytes, packed};
    Barrier& full = ring.full[slot];
    full.arrive_expecting(Plan::kPanelBytes + unit_bytes);
#pragma unroll
    for (int box = 0; box < Plan::kTokens; box += Plan::kBoxTokens) {
      const uint32_t destination = address + box / kBandTokens * kBandBytes;
      Plan::kFirst ? copy_box(destination, input, panel * kPanel, token + box, full)
                   : copy_box(destination, input, token + box, panel * kPanel, full);
    }
    copy_bytes(packed, units, unit_bytes, full);
  }
  __syncwarp();
}

// Each lane reads one panel's step, and tells the warp when its turn comes.
template <typename Plan>
__device__ __forceinline__ void feed(Ring& ring, const CUtensorMap& input, const Schedule& schedule, int tiles) {
  Feeder feeder(ring);
  const int lane = threadIdx.x % kWarp;
  for (int tile = blockIdx.x; tile < tiles;) {
    const int taken = lane == 0 ? atomicAdd(schedule.tiles_taken, 1) : 0,
              token = tile / schedule.groups * Plan::kTokens;
    const Step* steps = schedule.steps + int64_t(tile % schedule.groups) * schedule.panels;
    const auto step_at = [&](int panel) { return panel < schedule.panels ? steps[panel] : Step{}; };
    Step next = step_at(lane);
    for (int first = 0; first < schedule.panels; first += kWarp) {
      const Step own = next;
      next = step_at(first + kWarp + lane);
      for (unsigned left = __ballot_sync(kAllLanes, own.live != 0); left; left &= left - 1) {
        const int turn = __ffs(left) - 1;
        const auto told = [&](uint32_t word) -> uint64_t { return uniform(lane == turn ? word : 0); };
        const uint64_t live = told(own.live) | (Plan::kRows * Plan::kAcross > 32 ? told(own.live >> 32) << 32 : 0);
        feed_step<Plan>(ring, feeder, input, schedule.units + told(own.first_unit) * Plan::kUnitBytes, live, token,
                        first + turn);
      }
    }
    feeder.end_tile(tile);
    tile = gridDim.x + uniform(taken);
  }
  feeder.end_tile(kNoTile);
}

template <typename Plan>
using Sums = float[Plan::kBands][Plan::kOwnRows][Plan::kSize / 2];

template <typename Plan>
__device__ __forceinline__ void multiply_step(Sums<Plan>& sums, const Message& step) {
  constexpr int kSlices = Plan::kUnitDepth / 16;
  constexpr int kInputSlice = (Plan::kFirst ? 16 * kBandTokens : 16) * sizeof(Scalar) / 16,
                kUnitSlice = 2 * Plan::kSize;
  const uint64_t input = operand_descriptor(step.input, kBandBytes);
  uint64_t unit = packed_descriptor(step.units);
#pragma unroll
  for (int row = 0; row < Plan::kOwnRows; ++row) {
    const auto multiply_unit = [&](int column) {
      // Each branch begins and commits its own products, or the assembler waits for every one in turn.
      begin_products();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice, unit += kUnitSlice) {
#pragma unroll
        for (int band = 0; band < Plan::kBands; ++band) {
          const uint64_t a = input + (band * kBandBytes / 16 + (column * kSlices + slice) * kInputSlice);
          hopper::multiply<Plan::kSize, Plan::kFirst, false>(sums[band][row], a, unit, true);
        }
      }
      commit_products();
    };
    const unsigned columns = (step.live >> row * Plan::kAcross) % (1 << Plan::kAcross);
    if (Plan::kOwnRows > 1 && columns == 0) continue;
#pragma unroll
    for (int column = 0; column < Plan::kAcross; ++column) {
      if (Plan::kAcross == 1 || columns >> column & 1) multiply_unit(column);
    }
  }
}

template <typename Plan>
__device__ __forceinline__ void store_tile(const Product& product, const Schedule& schedule, int tile, int warpgroup,
                                           Sums<Plan>& sums) {
  const int token = tile / schedule.groups * Plan::kTokens +
                    (Plan::kSplitsRows ? 0 : warpgroup * Plan::kBands * kBandTokens) +
                    threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4;
  const int first_row = tile % schedule.groups * Plan::kRows + (Plan::kSplitsRows ? warpgroup * Plan::kOwnRows : 0);
#pragma unroll
  for (int half = 0; half < 2 * Plan::kBands; ++half) {
    const int own_token = token + half / 2 * kBandTokens + half % 2 * 8;
    if (own_token >= product.input.tokens) break;
#pragma unroll
    for (int row = 0; row < Plan::kOwnRows; ++row) {
      if (first_row + row >= product.output_blocks()) break;
#pragma unroll
      for (int span = 0; span < Plan::kSize; span += Plan::kSpan) {
        store_output<Plan::kRun>(
            product, own_token, (first_row + row) * Plan::kSize + span + threadIdx.x % 4 * Plan::kRun,
            [&](int i) { return sums[half / 2][row][span / 2 + i / 2 * 4 + half % 2 * 2 + i % 2]; });
      }
    }
  }
}

template <typename Plan>
__device__ __forceinline__ void consume(Ring& ring, const Product& product, const Schedule& schedule, int warpgroup) {
  unsigned count = 0;
  const auto release = [&](unsigned message) {
    if (elected()) ring.empty[message % kSlots].arrive();
  };
  const auto receive = [&] {
    ring.full[count % kSlots].wait(count / kSlots % 2);
    const Message message = ring.messages[count++ % kSlots][warpgroup];
    return Message{uniform(message.live), uniform(message.input), uniform(message.units), int(uniform(message.tile))};
  };
  for (Message message; (message = receive()).tile != kNoTile;) {
    Sums<Plan> sums = {};
    const auto pin_sums = [&] {
#pragma unroll
      for (int i = 0; i < Plan::kBands * Plan::kOwnRows; ++i) pin(sums[i / Plan::kOwnRows][i % Plan::kOwnRows]);
    };
    pin_sums();
    const unsigned first = count;
#pragma unroll 1
    for (; message.input != kNoInput; message = receive()) {
      multiply_step<Plan>(sums, message);
      // Either way, the step before this one is then done.
      Plan::kSplitsRows && !message.live ? await_products<0>() : await_products<1>();
      if (count != first) release(count - 2);
    }
    await_products<0>();
    pin_sums();
    if (count != first) release(count - 2);
    release(count - 1);
    store_tile<Plan>(product, schedule, message.tile, warpgroup, sums);
    __syncwarp();  // lets the assembler keep the descriptors in uniform registers
  }
}

template <typename Plan>
__global__ void __launch_bounds__((kConsumers + 1) * kWarpgroup, 1)
    product_kernel(const __grid_constant__ CUtensorMap input, const __grid_constant__ Product product,
                   const __grid_constant__ Schedule schedule, int tiles) {
  extern __shared__ __align__(1024) char ring_memory[];
  auto& ring = *reinterpret_cast<Ring*>(ring_memory);
  if (threadIdx.x < kSlots) {
    ring.full[threadIdx.x].initialise(1);
    ring.empty[threadIdx.x].initialise(kConsumers * kWarpgroup / kWarp);
  }
  fence_async_proxy();
  __syncthreads();
  await_previous_kernel();

  const int warp = uniform(threadIdx.x / kWarp), warpgroup = warp / (kWarpgroup / kWarp);
  if (warpgroup == kConsumers) {
    give_up_registers<56>();
    if (warp % (kWarpgroup / kWarp) == 0) feed<Plan>(ring, input, schedule, tiles);
  } else {
    claim_registers<224>();
    consume<Plan>(ring, product, schedule, warpgroup);
  }
}

}  // namespace

void multiply_on_hopper(Context& context, const Product& product) {
  const Features& x = product.input;
  with_size<16, 128>(product.layout.size, [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    const Schedule schedule = pack<Grouping<kSize>>(context, product);
    with_constant(x.first, [&](auto first) {
      using Chosen = Plan<kSize, decltype(first)::value>;
      const CUtensorMap input = x.first ? tensor_map(x.data, x.width, x.tokens, x.stride, kPanel)
                                        : tensor_map(x.data, x.tokens, x.width, x.stride, Chosen::kBoxTokens);
      const int tiles = schedule.groups * ceil_div(x.tokens, Chosen::kTokens);
      const Grid grid{lesser(tiles, multiprocessors()), (kConsumers + 1) * kWarpgroup, sizeof(Ring)};
      launch(context, product_kernel<Chosen>, grid, input, product, schedule, tiles);
    });
  });
}

}  // namespace seqtrain::block_sparse
#endif
