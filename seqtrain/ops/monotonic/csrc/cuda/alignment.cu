// The alignment of kernels.h. A block walks all the rows of one item, scanning each with one barrier, while the next
// row is on its way to registers and later ones to L2. Rows wider than the block are cut into tiles of columns; the
// block finishes all rows of one tile, and leaves what crosses its edge in each row for the next.
#include "row_scan.cuh"

namespace seqtrain::monotonic {
namespace {

constexpr int kRowsAhead = 8;

// A thread's columns of one item's rows, within one tile.
template <bool kAligned>
struct Columns {
  const Shape& shape;
  int first, length;
  bool preserve_mass;

  __device__ Columns(const Shape& shape, bool preserve_mass, int tile)
      : shape(shape),
        first((tile * blockDim.x + threadIdx.x) * kSegment),
        length(checked_length(shape, blockIdx.x)),
        preserve_mass(preserve_mass) {}

  template <typename T>
  __device__ __forceinline__ T* row(T* array, int i) const {
    return array + (int64_t(blockIdx.x) * shape.targets + clamped(i, 0, shape.targets - 1)) * shape.sources;
  }

  // Also starts fetching the row that is due kRowsAhead steps later.
  __device__ __forceinline__ Segment<kAligned> load(const Scalar* array, int i, int step) const {
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(row(array, i + kRowsAhead * step) + lesser(first, shape.sources - 1)));
    return {row(array, i), first, shape.sources};
  }
  __device__ __forceinline__ void store(Scalar* array, int i, const Real (&values)[kSegment]) const {
    Segment<kAligned>::store(row(array, i), first, shape.sources, values);
  }

  __device__ __forceinline__ bool real(int k) const { return first + k < length; }
  __device__ __forceinline__ bool uses_p(int k) const { return first + k < length - preserve_mass; }
  __device__ __forceinline__ Real probability(const Segment<kAligned>& p, int k) const {
    return uses_p(k) ? p[k] : real(k);
  }
};

// What moves on past a position, from what arrives at it and what the previous row left there.
__device__ __forceinline__ Affine passing(Real p, Real previous) { return {1 - p, (1 - p) * previous}; }

// `edges` is (items, tiles - 1, targets). `alpha` is null when only they are wanted.
template <bool kAligned>
__global__ void __launch_bounds__(kMaxThreads, 1)
    alignment_kernel(const __grid_constant__ Shape shape, bool preserve_mass, int tiles, const Scalar* all_p,
                     Scalar* all_alpha, Real* edges) {
  __shared__ Rightward::Storage storage[2];
  await_previous_kernel();
  for (int tile = 0; tile < tiles; ++tile) {
    const Columns<kAligned> columns(shape, preserve_mass, tile);
    Real* right_edge = edges + (int64_t(blockIdx.x) * (tiles - 1) + tile) * shape.targets;
    Real alpha[kSegment] = {Real(columns.first == 0)};
    auto next = columns.load(all_p, 0, 1);
    for (int i = 0; i < shape.targets; ++i) {
      Real p[kSegment];
#pragma unroll
      for (int k = 0; k < kSegment; ++k) p[k] = columns.probability(next, k);
      next = columns.load(all_p, i + 1, 1);
      const Real entering = tile > 0 ? right_edge[i - shape.targets] : 0;
      const auto step = [&](int k) { return passing(p[k], alpha[k]); };
      const Rightward scan(blockDim.x, storage[i % 2], step);
      __syncthreads();
      const Real leaving =
          scan.run(entering, step, [&](int k, Real arriving, Real) { alpha[k] = p[k] * (arriving + alpha[k]); });
      if (all_alpha) columns.store(all_alpha, i, alpha);
      if (tile + 1 < tiles && threadIdx.x == blockDim.x - 1) right_edge[i] = leaving;
    }
    __syncthreads();
  }
}

// `edges` come from the forward kernel; once a tile has used its left one, it puts its own dq there.
template <bool kAligned>
__global__ void __launch_bounds__(kMaxThreads, 1)
    alignment_gradient_kernel(const __grid_constant__ Shape shape, bool preserve_mass, int tiles, const Scalar* all_p,
                              const Scalar* all_alpha, const Scalar* all_gradient, Scalar* all_d_p, Real* edges) {
  __shared__ Rightward::Storage q_storage[2];
  __shared__ Leftward::Storage d_q_storage[2];
  await_previous_kernel();
  for (int tile = tiles - 1; tile >= 0; --tile) {
    const Columns<kAligned> columns(shape, preserve_mass, tile);
    Real* right_edge = edges + (int64_t(blockIdx.x) * (tiles - 1) + tile) * shape.targets;
    Real d_q[kSegment] = {};
    const int last = shape.targets - 1;
    auto next_p = columns.load(all_p, last, -1), next_previous = columns.load(all_alpha, last - 1, -1),
         next_gradient = columns.load(all_gradient, last, -1);
    for (int i = last; i >= 0; --i) {
      Real p[kSegment], previous[kSegment], total[kSegment], d_p[kSegment];
#pragma unroll
      for (int k = 0; k < kSegment; ++k) {
        p[k] = columns.probability(next_p, k);
        previous[k] = i > 0 && columns.real(k) ? next_previous[k] : columns.first + k == 0;
        total[k] = columns.real(k) ? next_gradient[k] + d_q[k] : 0;
      }
      next_p = columns.load(all_p, i - 1, -1);
      next_previous = columns.load(all_alpha, i - 2, -1);
      next_gradient = columns.load(all_gradient, i - 1, -1);
      const Real from_left = tile > 0 ? right_edge[i - shape.targets] : 0,
                 from_right = tile + 1 < tiles ? right_edge[i] : 0;
      const auto q_step = [&](int k) { return passing(p[k], previous[k]); };
      const auto d_q_step = [&](int k) { return Affine{1 - p[k], p[k] * total[k]}; };
      const Rightward q_scan(blockDim.x, q_storage[i % 2], q_step);
      const Leftward d_q_scan(blockDim.x, d_q_storage[i % 2], d_q_step);
      __syncthreads();
      q_scan.run(from_left, q_step, [&](int k, Real arriving, Real) { d_p[k] = arriving + previous[k]; });
      d_q_scan.run(from_right, d_q_step, [&](int k, Real next, Real own) {
        d_p[k] = columns.uses_p(k) ? d_p[k] * (total[k] - next) : 0;
        d_q[k] = own;
      });
      columns.store(all_d_p, i, d_p);
      if (tile > 0 && threadIdx.x == 0) right_edge[i - shape.targets] = d_q[0];
    }
    __syncthreads();
  }
}

struct Walk {
  Grid grid;
  int tiles;
  bool aligned;
  Real* edges;

  Walk(Context& context, const Shape& shape)
      : grid{shape.items, unsigned(threads_for_row(shape.sources))},
        tiles(ceil_div(shape.sources, kMaxThreads * kSegment)),
        aligned(shape.sources % kVector == 0),
        edges(tiles > 1 ? context.scratch<Real>(shape.rows() * (tiles - 1)) : nullptr) {}

  void forward(Context& context, const Shape& shape, bool preserve_mass, const void* p, void* alpha) const {
    launch(context, aligned ? alignment_kernel<true> : alignment_kernel<false>, grid, shape, preserve_mass, tiles,
           static_cast<const Scalar*>(p), static_cast<Scalar*>(alpha), edges);
  }
};

}  // namespace

void align(Context& context, const Shape& shape, bool preserve_mass, const void* p, void* alpha) {
  Walk(context, shape).forward(context, shape, preserve_mass, p, alpha);
}

void differentiate_alignment(Context& context, const Shape& shape, bool preserve_mass, const void* p, const void* alpha,
                             const void* gradient, void* d_p) {
  const Walk walk(context, shape);
  if (walk.tiles > 1) walk.forward(context, shape, preserve_mass, p, nullptr);
  launch(context, walk.aligned ? alignment_gradient_kernel<true> : alignment_gradient_kernel<false>, walk.grid, shape,
         preserve_mass, walk.tiles, static_cast<const Scalar*>(p), static_cast<const Scalar*>(alpha),
         static_cast<const Scalar*>(gradient), static_cast<Scalar*>(d_p), walk.edges);
}

}  // namespace seqtrain::monotonic
