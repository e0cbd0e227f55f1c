// The maths of kernels.h for every type and block size, on any GPU from Ampere on. In the product, a warp takes some
// tokens and a part of a block row, and walks that row's live blocks; with few tokens, a thread block's warps share
// that walk. In dW, a warp takes a square part of one block and a share of the tokens. Shares are added in order.
#include "common.cuh"
#include "warp_product.cuh"

namespace seqtrain::block_sparse {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kSmallestPart = 16, kLargestPart = kHalfPrecision ? 64 : 32;
constexpr int kWarpTokens = sizeof(Scalar) == 8 ? 32 : 64;
constexpr int kFewTasksPerMultiprocessor = 2;
// dW's tokens are shared out until there are about this many warps, but not into shares shorter than this.
constexpr int kWarpsPerMultiprocessor = 16, kShortestShare = 256;

template <int kPart>
constexpr int kDepthFor = lesser<int>(kPart, 64 / sizeof(Scalar));

__device__ __forceinline__ Operand tokens_by_features(const Features& matrix) {
  return {static_cast<const Scalar*>(matrix.data), matrix.stride, !matrix.first, int(matrix.tokens), matrix.width};
}

__device__ __forceinline__ Operand features_by_tokens(const Features& matrix) {
  return {static_cast<const Scalar*>(matrix.data), matrix.stride, matrix.first, matrix.width, int(matrix.tokens)};
}

template <int kPart>
__global__ void __launch_bounds__(kThreads)
    product_kernel(const __grid_constant__ Product product, int parts, int sharers) {
  constexpr int kDepth = kDepthFor<kPart>;
  await_previous_kernel();
  const int size = product.layout.size, lane = threadIdx.x % kWarp;
  const int feature = blockIdx.x % parts * lesser(size, kPart);
  const int warp = threadIdx.x / kWarp, token = (blockIdx.x / parts * kWarps + warp) / sharers * kWarpTokens;
  if (token >= product.input.tokens) return;

  WarpSums<kWarpTokens, kPart> sums;
  for (int first = warp % sharers; first < product.input_blocks(); first += kWarp * sharers) {
    const int own_column = first + lane * sharers;
    const int own = own_column < product.input_blocks() ? product.live_block(feature / size, own_column) : kAbsent;
    for (unsigned left = __ballot_sync(kAllLanes, own != kAbsent); left; left &= left - 1) {
      const int turn = __ffs(left) - 1, block = __shfl_sync(kAllLanes, own, turn);
      Operand input = tokens_by_features(product.input).from(token, (first + turn * sharers) * size);
      input.depth = size;
      const Operand weight{static_cast<const Scalar*>(product.weight) + int64_t(block) * size * size, size,
                           !product.transposed, size, size};
#pragma unroll 1
      for (int k = 0; k < size; k += kDepth) {
        const Fragment<kWarpTokens, kDepth> a(input.from(0, k));
        Fragment<kPart, kDepth> b(weight.from(feature % size, k));
        if (product.gate) b.scale(product.gate[block]);
        sums.add(a, b, product.allow_tf32);
      }
    }
  }
  if (sharers > 1) sums.gather_in_first_warp();
  if (warp % sharers > 0) return;
#pragma unroll
  for (int row = 0; row < sums.kOwnRows; ++row) {
    if (token + sums.first_row() + row >= product.input.tokens || sums.first_column() >= size) break;
    store_output<sums.kOwnColumns>(product, token + sums.first_row() + row, feature + sums.first_column(),
                                   [&](int column) { return sums(row, column); });
  }
}

struct Pairs {
  Pair items[kMostPairs];
  int count;
};

// `partials` is (shares, blocks, size, size), or null if there is one share.
template <int kPart>
__global__ void __launch_bounds__(kThreads)
    gradient_kernel(const __grid_constant__ WeightGradient job, const __grid_constant__ Pairs pairs, int shares,
                    Real* partials) {
  constexpr int kDepth = kDepthFor<kPart>;
  await_previous_kernel();
  const Layout& layout = job.layout;
  const int size = layout.size, across = ceil_div(size, kPart);
  const int64_t warp = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarp, task = warp / (across * across);
  const int part = warp % (across * across), block = task % layout.blocks, share = task / layout.blocks;
  if (share >= shares) return;
  const int row = first_where(0, layout.rows, [&](int r) { return layout.before(r + 1, layout.columns) > block; });
  const int in_row = block - layout.before(row, layout.columns);
  const int column = first_where(
      0, layout.columns, [&](int c) { return layout.before(row + 1, c + 1) - layout.before(row, c + 1) > in_row; });
  const int top = part / across * kPart, left = part % across * kPart;

  WarpSums<kPart, kPart> sums;
  for (int index = 0; index < pairs.count; ++index) {
    const Pair& pair = pairs.items[index];
    const Operand dy = features_by_tokens(pair.dy).from(row * size + top, 0),
                  x = features_by_tokens(pair.x).from(column * size + left, 0);
    const int64_t steps = ceil_div(pair.x.tokens, kDepth);
#pragma unroll 1
    for (int k = steps * share / shares * kDepth, end = steps * (share + 1) / shares * kDepth; k < end; k += kDepth)
      sums.add(Fragment<kPart, kDepth>(dy.from(0, k)), Fragment<kPart, kDepth>(x.from(0, k)), job.allow_tf32);
  }

  const int first_row = top + sums.first_row(), first_column = left + sums.first_column();
  if (first_row >= size || first_column >= size) return;
  const BlockWriter write(job, block);
#pragma unroll
  for (int i = 0; i < sums.kOwnRows * sums.kOwnColumns; ++i) {
    const int r = i / sums.kOwnColumns, c = i % sums.kOwnColumns;
    if (partials) {
      partials[(task * size + first_row + r) * size + first_column + c] = sums(r, c);
    } else {
      write(first_row + r, first_column + c, sums(r, c));
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    add_shares_kernel(const __grid_constant__ WeightGradient job, int shares, const Real* partials) {
  await_previous_kernel();
  const int size = job.layout.size, elements = job.layout.blocks * size * size, i = blockIdx.x * kThreads + threadIdx.x;
  if (i >= elements) return;
  Real sum = 0;
  for (int share = 0; share < shares; ++share) sum += partials[share * elements + i];
  BlockWriter(job, i / (size * size))(i / size % size, i % size, sum);
}

}  // namespace

void multiply(Context& context, const Product& product) {
  const int size = product.layout.size, parts = product.output_blocks() * ceil_div(size, kLargestPart);
  // So few tasks would leave most of the GPU idle while each walked its row.
  const int64_t token_tiles = ceil_div(product.input.tokens, kWarpTokens);
  const int sharers = parts * token_tiles <= kFewTasksPerMultiprocessor * multiprocessors() ? kWarps : 1;
  if constexpr (SEQTRAIN_USES_WGMMA) {
    if (size >= 16 && sharers == 1) return multiply_on_hopper(context, product);
  }
  with_size<kSmallestPart, kLargestPart>(size, [&](auto part) {
    launch(context, product_kernel<part()>, {parts * ceil_div(token_tiles * sharers, kWarps), kThreads}, product, parts,
           sharers);
  });
}

void differentiate_weight(Context& context, const WeightGradient& job, std::span<const Pair> given) {
  const int size = job.layout.size;
  if constexpr (SEQTRAIN_USES_WGMMA) {
    if (size >= 16) return differentiate_weight_on_hopper(context, job, given);
  }
  Pairs pairs{};
  int64_t tokens = 0;
  for (const Pair& pair : given) pairs.items[pairs.count++] = pair, tokens += pair.x.tokens;
  with_size<kSmallestPart, SEQTRAIN_USES_WGMMA ? kSmallestPart : kLargestPart>(size, [&](auto part) {
    const int64_t parts = int64_t(job.layout.blocks) * ceil_div(size, part) * ceil_div(size, part);
    const int shares =
        lesser(ceil_div<int64_t>(kWarpsPerMultiprocessor * multiprocessors(), parts), ceil_div(tokens, kShortestShare));
    const int64_t elements = int64_t(job.layout.blocks) * size * size;
    Real* partials = shares > 1 ? context.scratch<Real>(shares * elements) : nullptr;
    launch(context, gradient_kernel<part()>, {ceil_div(parts * shares, kWarps), kThreads}, job, pairs, shares,
           partials);
    if (partials) launch(context, add_shares_kernel, {ceil_div(elements, kThreads), kThreads}, job, shares, partials);
  });
}

}  // namespace seqtrain::block_sparse
