// y = x W^T and dx = dy W (see kernels.h) for 16-bit types on Hopper.
//
// A tile is some tokens by a whole group of block rows (see packing.cuh), which
// share each panel of x. Thread blocks work in pairs on neighbouring tokens, each multicasting half of the weights.
// Pairs are persistent and claim tiles in order, which evens out any layout and keeps the tokens in use within L2.
// One warp feeds a ring of steps, which take only as much room as their live units need. Two warpgroups multiply.
#include "common.cuh"

#if SEQTRAIN_USES_WGMMA
#include "cuda/hopper.cuh"
#include "packing.cuh"

namespace seqtrain::block_sparse {
namespace {

using namespace hopper;

constexpr int kPair = 2;
constexpr int kConsumers = 2;
constexpr int kBandTokens = 64, kBandBytes = kBandTokens * kPanel * sizeof(Scalar);  // of one instruction
constexpr int kSlots = 16;
constexpr int kRingBytes = 224 * 1024, kStepAlignment = 1024;
// The leader of a pair can be a tile ahead for each slot.
constexpr int kMailboxes = 2 * kSlots;
constexpr int kNoTile = -1;

template <int kSize, bool kFeaturesFirst>
struct Plan : Grouping<kSize> {
  static constexpr bool kFirst = kFeaturesFirst;
  static constexpr int kTokens = kSize >= 64 ? 256 : 128, kPanelBytes = kTokens / kBandTokens * kBandBytes;
  static constexpr bool kDividesRows = Grouping<kSize>::kHalves > 1;  // among the warpgroups, or else the tokens
  static constexpr int kBands = kTokens / kBandTokens / (kDividesRows ? 1 : kConsumers);  // of a warpgroup
  __device__ __forceinline__ static int first_band(int warpgroup) { return kDividesRows ? 0 : warpgroup * kBands; }
  __device__ __forceinline__ static int half_of(int warpgroup) { return kDividesRows ? warpgroup : 0; }
  static constexpr int kBoxTokens = kFirst ? kBandTokens : kConsumers * kBandTokens;
};

// A step to multiply, or with no live unit the end of a tile.
struct alignas(16) Message {
  uint64_t live;
  uint32_t address;
  int tile;
};

struct Ring {
  char bytes[kRingBytes];
  Message messages[kSlots];
  Barrier full[kSlots], empty[kSlots], delivered[kMailboxes];
  int mailboxes[kMailboxes];
};

// The feeding warp's account of the ring. Positions count on past the ring's end, and may overflow.
class Feeder {
 public:
  __device__ __forceinline__ explicit Feeder(Ring& ring) : ring_(ring) {}

  struct Room {
    int slot;
    uint32_t address;
  };

  // Waits until both blocks of the pair are done with the next slot and the next `bytes`.
  __device__ __forceinline__ Room claim(int bytes) {
    if (offset_ + bytes > kRingBytes) position_ += kRingBytes - offset_, offset_ = 0;
    for (; released_ != issued_; ++released_) {
      const unsigned oldest = __shfl_sync(kAllLanes, own_slots_position_, released_ % kSlots);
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
    if (threadIdx.x % kWarp != 0) return;
    ring_.messages[slot] = {0, 0, tile};
    ring_.full[slot].arrive_expecting(0);
  }

 private:
  Ring& ring_;
  unsigned issued_ = 0, released_ = 0, position_ = 0, offset_ = 0;
  unsigned own_slots_position_ = 0;  // lane i remembers slot i's
};

template <typename Plan>
__device__ __forceinline__ int first_token(const Schedule& schedule, int tile) {
  return (tile / schedule.groups * kPair + cluster_rank()) * Plan::kTokens;
}

// Each lane looks at one panel's step, and issues it when its turn comes.
template <typename Plan>
__device__ __forceinline__ void feed_tile(Ring& ring, Feeder& feeder, const CUtensorMap& input,
                                          const Schedule& schedule, int tile) {
  const int lane = threadIdx.x % kWarp, token = first_token<Plan>(schedule, tile);
  const Step* steps = schedule.steps + int64_t(tile % schedule.groups) * schedule.panels;
  const auto step_at = [&](int panel) { return panel < schedule.panels ? steps[panel] : Step{}; };
  Step next = step_at(lane);
  for (int panel = lane; panel - lane < schedule.panels; panel += kWarp) {
    const Step own = next;
    next = step_at(panel + kWarp);
    const int unit_bytes = __popcll(own.live) * Plan::kUnitBytes;
    for (unsigned left = __ballot_sync(kAllLanes, own.live != 0); left; left &= left - 1) {
      const int turn = __ffs(left) - 1;
      const auto [slot, address] = feeder.claim(
          Plan::kPanelBytes + round_up<unsigned>(__shfl_sync(kAllLanes, unit_bytes, turn), kStepAlignment));
      if (lane != turn) continue;
      Barrier& full = ring.full[slot];
      ring.messages[slot] = {own.live, address, tile};
      full.arrive_expecting(Plan::kPanelBytes + unit_bytes);
#pragma unroll
      for (int box = 0; box < Plan::kTokens; box += Plan::kBoxTokens) {
        const uint32_t destination = address + box / kBandTokens * kBandBytes;
        Plan::kFirst ? copy_box(destination, input, panel * kPanel, token + box, full)
                     : copy_box(destination, input, token + box, panel * kPanel, full);
      }
      const int share = unit_bytes / kPair, start = cluster_rank() * share;
      multicast_bytes(address + Plan::kPanelBytes + start, schedule.units + own.first_unit * Plan::kUnitBytes + start,
                      share, full, kPair);
    }
  }
  feeder.end_tile(tile);
}

template <typename Plan>
__device__ __forceinline__ void feed(Ring& ring, const CUtensorMap& input, const Schedule& schedule, int tiles) {
  Feeder feeder(ring);
  const bool leads = cluster_rank() == 0, speaks = threadIdx.x % kWarp == 0;
  for (int tile = blockIdx.x / kPair, turn = 0; tile < tiles; ++turn) {
    int next = leads && speaks ? atomicAdd(schedule.tiles_taken, 1) : 0;
    feed_tile<Plan>(ring, feeder, input, schedule, tile);
    Barrier& delivered = ring.delivered[turn % kMailboxes];
    if (speaks && leads) {
      for (int rank = 1; rank < kPair; ++rank) delivered.send(rank, &ring.mailboxes[turn % kMailboxes], next);
    } else if (speaks) {
      delivered.arrive_expecting(sizeof(int));
      delivered.wait(turn / kMailboxes % 2);
      next = ring.mailboxes[turn % kMailboxes];
    }
    tile = gridDim.x / kPair + __shfl_sync(kAllLanes, next, 0);
  }
  feeder.end_tile(kNoTile);
}

template <typename Plan>
using Sums = float[Plan::kBands][Plan::kHalfRows][Plan::kSize / 2];

template <typename Plan>
__device__ __forceinline__ void multiply_step(Sums<Plan>& sums, uint64_t live, uint32_t address, int warpgroup) {
  constexpr int kSlices = Plan::kUnitDepth / 16;
  constexpr int kInputSlice = (Plan::kFirst ? 16 * kBandTokens : 16) * sizeof(Scalar) / 16,
                kUnitSlice = 2 * Plan::kSize;
  const uint64_t input = operand_descriptor(address + Plan::first_band(warpgroup) * kBandBytes, kBandBytes);
  const int skipped = Plan::half_of(warpgroup) * Plan::kHalfRows * Plan::kAcross;
  uint64_t unit =
      packed_descriptor(address + Plan::kPanelBytes + __popcll(live & ((1ull << skipped) - 1)) * Plan::kUnitBytes);
  live >>= skipped;
  // A step without a product of its own would not wait for the one before it.
  if (Plan::kDividesRows && live % (1ull << Plan::kHalfRows * Plan::kAcross) == 0) await_products<0>();
#pragma unroll
  for (int row = 0; row < Plan::kHalfRows; ++row) {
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
    const unsigned columns = unsigned(live >> row * Plan::kAcross) % (1 << Plan::kAcross);
    if (Plan::kRows > 1 && columns == 0) continue;
    if constexpr (Plan::kAcross > 2) {
#pragma unroll 1
      for (unsigned left = columns; left; left &= left - 1) multiply_unit(__ffs(left) - 1);
    } else {
#pragma unroll
      for (int column = 0; column < Plan::kAcross; ++column) {
        if (Plan::kAcross == 1 || columns >> column & 1) multiply_unit(column);
      }
    }
  }
}

template <typename Plan>
__device__ __forceinline__ void store_tile(const Product& product, const Schedule& schedule, int tile, int warpgroup,
                                           Sums<Plan>& sums) {
  const int token = first_token<Plan>(schedule, tile) + Plan::first_band(warpgroup) * kBandTokens +
                    threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4;
  const int first_row = (tile % schedule.groups * Plan::kHalves + Plan::half_of(warpgroup)) * schedule.half_rows;
#pragma unroll
  for (int half = 0; half < 2 * Plan::kBands; ++half) {
    const int own_token = token + half / 2 * kBandTokens + half % 2 * 8;
    if (own_token >= product.input.tokens) break;
#pragma unroll
    for (int row = 0; row < Plan::kHalfRows; ++row) {
      if (row >= schedule.half_rows || first_row + row >= product.output_blocks()) break;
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
  const int lane = threadIdx.x % kWarp;
  unsigned count = 0;
  const auto release = [&](unsigned message) {
    if (lane < kPair) ring.empty[message % kSlots].arrive_in(lane);
  };
  const auto receive = [&] {
    ring.full[count % kSlots].wait(count / kSlots % 2);
    const Message message = ring.messages[count++ % kSlots];
    const uint64_t high = Plan::kRows * Plan::kAcross > 32 ? uniform(message.live >> 32) : 0;
    return Message{high << 32 | uniform(message.live), uniform(message.address), int(uniform(message.tile))};
  };
  for (Message message; (message = receive()).tile != kNoTile;) {
    Sums<Plan> sums = {};
    const auto pin_sums = [&] {
#pragma unroll
      for (int i = 0; i < Plan::kBands * Plan::kHalfRows; ++i) pin(sums[i / Plan::kHalfRows][i % Plan::kHalfRows]);
    };
    pin_sums();
    const unsigned first = count;
#pragma unroll 1
    for (; message.live; message = receive()) {
      multiply_step<Plan>(sums, message.live, message.address, warpgroup);
      await_products<1>();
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
  if (threadIdx.x < kMailboxes) ring.delivered[threadIdx.x].initialise(1);
  if (threadIdx.x < kSlots) {
    ring.full[threadIdx.x].initialise(1);
    ring.empty[threadIdx.x].initialise(kPair * kConsumers * kWarpgroup / kWarp);
  }
  fence_async_proxy();
  sync_cluster();
  await_previous_kernel();

  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == kConsumers) {
    give_up_registers<56>();
    if (threadIdx.x % kWarpgroup < kWarp) feed<Plan>(ring, input, schedule, tiles);
    __syncwarp();
    // A block's shared memory must outlive its partner's last signals.
    sync_cluster();
  } else {
    claim_registers<224>();
    consume<Plan>(ring, product, schedule, warpgroup);
    sync_cluster();
  }
}

}  // namespace

void multiply_on_hopper(Context& context, const Product& product) {
  const Features& x = product.input;
  with_size<16, 128>(product.layout.size, [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    const int pairs = multiprocessors() / kPair, token_tiles = ceil_div(x.tokens, kPair * Plan<kSize, false>::kTokens);
    const Schedule schedule = pack<Grouping<kSize>>(context, product, pairs / token_tiles);
    with_constant(x.first, [&](auto first) {
      using Chosen = Plan<kSize, decltype(first)::value>;
      const CUtensorMap input = x.first ? tensor_map(x.data, x.width, x.tokens, x.stride, kPanel)
                                        : tensor_map(x.data, x.tokens, x.width, x.stride, Chosen::kBoxTokens);
      const int tiles = schedule.groups * token_tiles;
      const Grid grid{kPair * lesser(tiles, pairs), (kConsumers + 1) * kWarpgroup, sizeof(Ring), kPair};
      launch(context, product_kernel<Chosen>, grid, input, product, schedule, tiles);
    });
  });
}

}  // namespace seqtrain::block_sparse
#endif
