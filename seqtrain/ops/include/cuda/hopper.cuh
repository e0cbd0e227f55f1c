// Hopper's asynchronous instructions by name: barriers, the tensor copy engine and warpgroup matrix products.
#pragma once

#include <cuda.h>

#include "cuda/numbers.cuh"

namespace seqtrain::hopper {

constexpr int kWarpgroup = 128;
constexpr int kSwizzleColumns = 64;  // 16-bit elements in one 128-byte row of a tile in shared memory

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
}

// Named barriers between two warpgroups, of which one signals and the other waits.
__device__ __forceinline__ void signal_warpgroup(int name) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(2 * kWarpgroup) : "memory");
}
__device__ __forceinline__ void await_warpgroup(int name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(2 * kWarpgroup) : "memory");
}

// Makes this thread's ordinary writes to shared memory visible to the copy engine and the tensor cores.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// An mbarrier in shared memory.
struct Barrier {
  uint64_t state;

  __device__ __forceinline__ uint32_t address() const { return shared_address(&state); }
  __device__ __forceinline__ void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  // Arrives at this barrier's twin in another block of the cluster.
  __device__ __forceinline__ void arrive_in(int rank) {
    asm volatile(
        "{ .reg .b32 twin;\n mapa.shared::cluster.u32 twin, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }
  // Stores to the twin of `destination` in another block, and counts its 4 bytes at this barrier's twin there.
  __device__ __forceinline__ void send(int rank, int* destination, int value) {
    asm volatile(
        "{ .reg .b32 twin, place;\n mapa.shared::cluster.u32 twin, %0, %2;\n mapa.shared::cluster.u32 place, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [place], %3, [twin]; }" ::"r"(address()),
        "r"(shared_address(destination)), "r"(rank), "r"(value)
        : "memory");
  }
  __device__ __forceinline__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra AGAIN; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
};

// Describes a 16-bit tensor, from its contiguous dimension outwards, that is copied in swizzled boxes of 64 or 32
// columns. Strides count elements. Reads outside it give zero.
template <int kRank>
CUtensorMap tensor_map(const void* data, const int64_t (&sizes)[kRank], const int64_t (&strides)[kRank - 1],
                       const int (&box)[kRank]) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t extents[kRank], bytes[kRank - 1];
  cuuint32_t box_extents[kRank], steps[kRank];
  for (int i = 0; i < kRank; ++i) extents[i] = sizes[i], box_extents[i] = box[i], steps[i] = 1;
  for (int i = 0; i < kRank - 1; ++i) bytes[i] = 2 * strides[i];
  const auto swizzle = box[0] == kSwizzleColumns ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  // Only a matrix is sure to be read along its rows.
  const auto promotion = kRank == 2 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(data), extents, bytes, box_extents, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled failed: " + std::to_string(status));
  return map;
}

// For a matrix whose rows are `stride` elements apart.
inline CUtensorMap tensor_map(const void* data, int64_t rows, int64_t columns, int64_t stride, int box_rows,
                              int box_columns = kSwizzleColumns) {
  return tensor_map<2>(data, {columns, rows}, {stride}, {box_columns, box_rows});
}

// True in one lane of a whole warp. Unlike a test of the lane, it lets a copy's arguments stay in uniform registers.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p;\n elect.sync _|p, 0xffffffff;\n selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

__device__ __forceinline__ void copy_box(uint32_t destination, const CUtensorMap& map, const int (&at)[5],
                                         Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(destination),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(full.address())
      : "memory");
}

__device__ __forceinline__ void copy_box(uint32_t destination, const CUtensorMap& map, int row, int column,
                                         Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          destination),
      "l"(&map), "r"(column), "r"(row), "r"(full.address())
      : "memory");
}

// Copies to the same place, and signals the same barrier, in each of the cluster's `blocks` blocks.
__device__ __forceinline__ void multicast_box(uint32_t destination, const CUtensorMap& map, int row, int column,
                                              Barrier& full, int blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
      "l"(&map), "r"(column), "r"(row), "r"(full.address()), "h"(uint16_t((1 << blocks) - 1))
      : "memory");
}

// The same for contiguous bytes.
__device__ __forceinline__ void multicast_bytes(uint32_t destination, const void* source, int bytes, Barrier& full,
                                                int blocks) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
      "%4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(full.address()), "h"(uint16_t((1 << blocks) - 1))
      : "memory");
}

// A value that all lanes hold, in a way that tells the assembler so. Descriptors must end up in uniform registers.
__device__ __forceinline__ uint32_t uniform(uint32_t value) { return __reduce_or_sync(kAllLanes, value); }

// Adding bytes / 16 to a descriptor moves its start.
__device__ __forceinline__ uint64_t descriptor(uint32_t address, uint32_t leading_bytes, uint32_t eight_rows_bytes,
                                               uint64_t swizzle) {
  return (address & 0x3ffff) >> 4 | leading_bytes >> 4 << 16 | uint64_t(eight_rows_bytes >> 4) << 32 | swizzle << 62;
}

// An operand in the swizzled boxes of a tensor map. A transposed one continues, past a box's columns, in the box
// `box_bytes` further on.
__device__ __forceinline__ uint64_t operand_descriptor(uint32_t address, uint32_t box_bytes,
                                                       int box_columns = kSwizzleColumns) {
  return descriptor(address, box_bytes, 16 * box_columns, box_columns == kSwizzleColumns ? 1 : 2);
}

// An operand of depth 16 in contiguous 8 x 8 matrices: both of the first 8 rows, then both of the next 8, and so on.
__device__ __forceinline__ uint64_t packed_descriptor(uint32_t address) { return descriptor(address, 128, 256, 0); }

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillPending>
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// Keeps the compiler from moving uses of the accumulators across a wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

#define SEQTRAIN_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SEQTRAIN_SUMS_16(i) SEQTRAIN_SUMS_4(i), SEQTRAIN_SUMS_4(i + 4), SEQTRAIN_SUMS_4(i + 8), SEQTRAIN_SUMS_4(i + 12)
#define SEQTRAIN_SUMS_32(i) SEQTRAIN_SUMS_16(i), SEQTRAIN_SUMS_16(i + 16)
#define SEQTRAIN_DECADE(d) \
  "%" #d "0, %" #d "1, %" #d "2, %" #d "3, %" #d "4, %" #d "5, %" #d "6, %" #d "7, %" #d "8, %" #d "9, "
#define SEQTRAIN_FIRST_30 SEQTRAIN_DECADE() SEQTRAIN_DECADE(1) SEQTRAIN_DECADE(2)
#define SEQTRAIN_FIRST_60 SEQTRAIN_FIRST_30 SEQTRAIN_DECADE(3) SEQTRAIN_DECADE(4) SEQTRAIN_DECADE(5)
#define SEQTRAIN_FIRST_90 SEQTRAIN_FIRST_60 SEQTRAIN_DECADE(6) SEQTRAIN_DECADE(7) SEQTRAIN_DECADE(8)
#define SEQTRAIN_FIRST_120 SEQTRAIN_FIRST_90 SEQTRAIN_DECADE(9) SEQTRAIN_DECADE(10) SEQTRAIN_DECADE(11)
#define SEQTRAIN_WGMMA_OF(type, width, registers, A, B, ADD, TA, TB, ...)                                            \
  asm volatile("{ .reg .pred add;\n setp.ne.b32 add, %" #ADD                                                         \
               ", 0;\n"                                                                                              \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type " {" registers "}, %" #A ", %" #B \
               ", add, 1, 1, %" #TA ", %" #TB "; }"                                                                  \
               : __VA_ARGS__                                                                                         \
               : "l"(a), "l"(b), "r"(int(add)), "n"(int(kTransposedA)), "n"(int(kTransposedB)))
#define SEQTRAIN_TYPED(instruction, ...)     \
  if constexpr (kDType == DType::bfloat16) { \
    instruction("bf16", __VA_ARGS__);        \
  } else {                                   \
    instruction("f16", __VA_ARGS__);         \
  }
#define SEQTRAIN_WGMMA(...) SEQTRAIN_TYPED(SEQTRAIN_WGMMA_OF, __VA_ARGS__)

// sums (64 x kWidth) = a (64 x 16) * b (16 x kWidth), plus sums if `add`. Operands run along the shared dimension
// in memory unless they are transposed.
template <int kWidth, bool kTransposedA, bool kTransposedB = kTransposedA>
__device__ __forceinline__ void multiply(float* sums, uint64_t a, uint64_t b, bool add) {
  if constexpr (kWidth == 8) {
    SEQTRAIN_WGMMA(8, "%0, %1, %2, %3", 4, 5, 6, 7, 8, SEQTRAIN_SUMS_4(0))
  } else if constexpr (kWidth == 16) {
    SEQTRAIN_WGMMA(16, "%0, %1, %2, %3, %4, %5, %6, %7", 8, 9, 10, 11, 12, SEQTRAIN_SUMS_4(0), SEQTRAIN_SUMS_4(4))
  } else if constexpr (kWidth == 32) {
    SEQTRAIN_WGMMA(32, SEQTRAIN_DECADE() "%10, %11, %12, %13, %14, %15", 16, 17, 18, 19, 20, SEQTRAIN_SUMS_16(0))
  } else if constexpr (kWidth == 64) {
    SEQTRAIN_WGMMA(64, SEQTRAIN_FIRST_30 "%30, %31", 32, 33, 34, 35, 36, SEQTRAIN_SUMS_32(0))
  } else if constexpr (kWidth == 128) {
    SEQTRAIN_WGMMA(128, SEQTRAIN_FIRST_60 "%60, %61, %62, %63", 64, 65, 66, 67, 68, SEQTRAIN_SUMS_32(0),
                   SEQTRAIN_SUMS_32(32))
  } else if constexpr (kWidth == 192) {
    SEQTRAIN_WGMMA(192, SEQTRAIN_FIRST_90 "%90, %91, %92, %93, %94, %95", 96, 97, 98, 99, 100, SEQTRAIN_SUMS_32(0),
                   SEQTRAIN_SUMS_32(32), SEQTRAIN_SUMS_32(64))
  } else if constexpr (kWidth == 256) {
    SEQTRAIN_WGMMA(256, SEQTRAIN_FIRST_120 "%120, %121, %122, %123, %124, %125, %126, %127", 128, 129, 130, 131, 132,
                   SEQTRAIN_SUMS_32(0), SEQTRAIN_SUMS_32(32), SEQTRAIN_SUMS_32(64), SEQTRAIN_SUMS_32(96))
  } else {
    // 192 rows of an operand take the same room as three transposed boxes of 64 x 64.
    multiply<192, kTransposedA, kTransposedB>(sums, a, b, add);
    multiply<kWidth - 192, kTransposedA, kTransposedB>(sums + 96, a, b + 192 * 128 / 16, add);
  }
}

#define SEQTRAIN_WGMMA_HELD_OF(type, width, registers, A, B, ADD, TB, ...)                                           \
  asm volatile("{ .reg .pred add;\n setp.ne.b32 add, %" #ADD                                                         \
               ", 0;\n"                                                                                              \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type " {" registers "}, {" A "}, %" #B \
               ", add, 1, 1, %" #TB "; }"                                                                            \
               : __VA_ARGS__                                                                                         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(kTransposedB)))

// The same with `a` in registers, laid out as for Ampere's product. They must stay unchanged until it is awaited.
template <int kWidth, bool kTransposedB>
__device__ __forceinline__ void multiply_held(float* sums, const uint32_t* a, uint64_t b, bool add) {
  if constexpr (kWidth == 32) {
    SEQTRAIN_TYPED(SEQTRAIN_WGMMA_HELD_OF, 32, SEQTRAIN_DECADE() "%10, %11, %12, %13, %14, %15", "%16, %17, %18, %19",
                   20, 21, 22, SEQTRAIN_SUMS_16(0))
  } else if constexpr (kWidth == 64) {
    SEQTRAIN_TYPED(SEQTRAIN_WGMMA_HELD_OF, 64, SEQTRAIN_FIRST_30 "%30, %31", "%32, %33, %34, %35", 36, 37, 38,
                   SEQTRAIN_SUMS_32(0))
  } else {
    static_assert(kWidth == 128);
    SEQTRAIN_TYPED(SEQTRAIN_WGMMA_HELD_OF, 128, SEQTRAIN_FIRST_60 "%60, %61, %62, %63", "%64, %65, %66, %67", 68, 69,
                   70, SEQTRAIN_SUMS_32(0), SEQTRAIN_SUMS_32(32))
  }
}

}  // namespace seqtrain::hopper
