// The joint network of joint.h, a chunk of cells at a time through scratch matrices of bounded size.
//
//   forward, all real cells:      hidden -> logits, reduced to arcs in registers
//   backward, cells that matter:  hidden -> logits -> d_logits
//                                 d_weight += d_logits' * hidden, d_bias += column sums of d_logits
//                                 d_hidden = d_logits * weight, summed into d_encoder and d_predictor
#include <optional>

#include "../kernels.h"
#include "epilogues.cuh"
#include "hidden_gradient.cuh"

#if SEQTRAIN_USES_WGMMA
#include "product_hopper.cuh"
#else
#include "product_ampere.cuh"
#endif

namespace seqtrain::rnnt {
namespace {

constexpr int kThreads = 256;

// Float16 holds too few exponents for small gradients, so d_logits is stored with its largest possible value at
// kLogitRange. d_hidden is stored smaller again, to leave room for large weights.
constexpr Real kLogitRange = 0x1p10, kHiddenShrink = 0x1p-6;

// The output projection as the products want it: see `shuffled`.
struct Projection {
  int padded_columns, padded_hidden;
  Scalar* weight;      // (padded_columns, hidden)
  Scalar* transposed;  // (padded_hidden, padded_columns), or null
  Real* token_bias;    // padded_columns + kWidestTile
};

// A block rewrites a square of 32 x 32 weights.
__global__ void __launch_bounds__(kThreads) projection_kernel(Batch batch, Joint joint, Projection projection) {
  __shared__ Scalar square[kShuffled][kShuffled + 2];
  await_previous_kernel();
  const int across = projection.padded_hidden / kShuffled, lane = threadIdx.x % kWarp;
  const int first_column = blockIdx.x / across * kShuffled, first_unit = blockIdx.x % across * kShuffled;
  for (int row = threadIdx.x / kWarp; row < kShuffled; row += kThreads / kWarp) {
    const int column = first_column + row, unit = first_unit + lane;
    Scalar value = Scalar(Real(0));
    if (column < batch.columns() && unit < joint.hidden) {
      value = static_cast<const Scalar*>(joint.weight)[int64_t(column) * joint.hidden + unit];
    }
    square[row][lane] = value;
    if (unit < joint.hidden) projection.weight[int64_t(shuffled(column)) * joint.hidden + unit] = value;
  }
  __syncthreads();
  for (int row = threadIdx.x / kWarp; projection.transposed && row < kShuffled; row += kThreads / kWarp) {
    const int64_t unit = shuffled(first_unit + row);
    projection.transposed[unit * projection.padded_columns + first_column + lane] = square[lane][row];
  }
  const int bias_size = projection.padded_columns + kWidestTile;
  for (int column = blockIdx.x * kThreads + threadIdx.x; column < bias_size; column += gridDim.x * kThreads) {
    const auto* bias = static_cast<const Scalar*>(joint.bias);
    projection.token_bias[column] = column >= batch.tokens ? -kInfinity : bias ? Real(bias[column]) : 0;
  }
}

Projection lay_out_projection(Context& context, const Batch& batch, const Joint& joint, bool with_transposed) {
  const int columns = round_up(batch.columns(), 64), hidden = round_up(joint.hidden, kShuffled);
  const Projection projection{columns, hidden, context.scratch<Scalar>(int64_t(columns) * joint.hidden),
                              with_transposed ? context.scratch<Scalar>(int64_t(columns) * hidden) : nullptr,
                              context.scratch<Real>(columns + kWidestTile)};
  launch(context, projection_kernel, {columns / kShuffled * (hidden / kShuffled), kThreads}, batch, joint, projection);
  return projection;
}

// A thread per row joins the tiles' parts of its softmax and records its arcs.
__global__ void __launch_bounds__(kThreads)
    arcs_kernel(Batch batch, const Scalar* bias, Chunk chunk, SoftmaxParts softmax, int column_tiles, Arcs arcs) {
  await_previous_kernel();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= chunk.rows()) return;
  const Row row = softmax.rows[index];
  ExpSum<Real> tokens;
  for (int tile = 0; tile < column_tiles; ++tile) tokens.add(softmax.parts[int64_t(tile) * chunk.capacity + index]);
  arcs.store(batch, row.item, row.t, row.u, row.label, tokens, true, [&](int column) {
    if (column < batch.tokens && column != batch.blank)
      return softmax.picks[SoftmaxParts::kLabel * chunk.capacity + index];
    const int pick = column == batch.blank ? SoftmaxParts::kBlank : SoftmaxParts::kDuration + column - batch.tokens;
    return fma(softmax.picks[pick * chunk.capacity + index], softmax.keep_scale, bias ? Real(bias[column]) : Real(0));
  });
}

// What one unit of the stored d_logits stands for.
__global__ void gradient_unit_kernel(int items, Upstream upstream, Real* unit) {
  await_previous_kernel();
  Real largest = 0;
  for (int item = threadIdx.x; item < items; item += kWarp) largest = fmax(largest, abs(upstream.scale(item)));
  largest = max_across(largest) / kLogitRange;
  if (threadIdx.x == 0) *unit = largest > 0 ? largest : 1;
}

// One gradient's running sums, and where the result goes.
struct Total {
  Real* sums;  // (copies, size)
  int64_t size;
  int copies;
  Real scale;
  void* result;
};

struct Totals {
  Total encoder, predictor, weight, bias;
};

template <int kCount>
__device__ void deliver(const Total& total, Real unit) {
  for (int64_t i = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kCount; i < total.size;
       i += gridDim.x * kThreads * kCount) {
    Real sums[kCount] = {};
    for (int copy = 0; copy < total.copies; ++copy) {
      const auto part = Pack<Real, kCount>::load(total.sums + copy * total.size + i);
#pragma unroll
      for (int j = 0; j < kCount; ++j) sums[j] += part[j];
    }
    Scalar* result = static_cast<Scalar*>(total.result) + i;
    const auto value = [&](int j) { return sums[j] * total.scale * unit; };
    if constexpr (kCount == 1) {
      *result = Scalar(value(0));
    } else {
      Pack<Scalar, kCount>::from(value).store(result);
    }
  }
}

__global__ void __launch_bounds__(kThreads) deliver_kernel(Totals totals, const Real* unit) {
  await_previous_kernel();
  deliver<1>(totals.bias, *unit);
  deliver<4>(totals.weight, *unit);
  deliver<4>(totals.predictor, *unit);
  deliver<4>(totals.encoder, *unit);
}

Totals start_totals(Context& context, const Batch& batch, const Joint& joint, const JointGradients& gradients,
                    int splits) {
  const int64_t hidden = joint.hidden;
  const Real input_scale = joint.keep_scale / kHiddenShrink;
  Totals totals{{nullptr, batch.items / batch.hypotheses * batch.frames * hidden, 1, input_scale, gradients.encoder},
                {nullptr, batch.items * batch.positions * hidden, 1, input_scale, gradients.predictor},
                {nullptr, batch.columns() * hidden, splits, joint.keep_scale, gradients.weight},
                {nullptr, batch.columns(), splits, 1, gradients.bias}};
  // The bias comes last, because its size alone could break the others' alignment.
  Total* const all[] = {&totals.encoder, &totals.predictor, &totals.weight, &totals.bias};
  int64_t size = 0;
  for (Total* total : all) {
    if (!total->result) total->size = 0;
    size += total->size * total->copies;
  }
  Real* sums = context.scratch<Real>(size);
  check(cudaMemsetAsync(sums, 0, size * sizeof(Real), stream_of(context)));
  for (Total* total : all) {
    total->sums = sums;
    sums += total->size * total->copies;
  }
  return totals;
}

// Chunks that between them could hold every cell of the batch.
class Chunks {
 public:
  int capacity;

  Chunks(const Batch& batch, const CellList& list, int64_t row_bytes)
      : total_(list.starts + list.frames), cells_(batch.cells()) {
    // Large batches get more scratch, since each chunk costs launches even when it is empty. So do large
    // vocabularies, whose chunks would otherwise have too few rows to fill the GPU.
    const int64_t wave = round_up(multiprocessors() * 128, Chunk::kAlignment);
    const int64_t rows = clamped<int64_t>(greater(cells_ / 16, wave) * row_bytes, 288 << 20, 416 << 20) / row_bytes;
    const int64_t granule = rows >= wave ? wave : Chunk::kAlignment;
    capacity = int(lesser(greater(rows / granule, int64_t(1)) * granule, round_up(cells_, Chunk::kAlignment)));
  }

  template <typename Body>
  void for_each(Body body) const {
    for (int64_t first = 0; first < cells_; first += capacity) body(Chunk{total_, first, capacity});
  }

 private:
  const int64_t* total_;
  int64_t cells_;
};

void check_hidden_size(const Joint& joint) {
  if (joint.hidden % kRun != 0)
    throw std::invalid_argument("the joint's hidden size must be padded to a multiple of 8");
}

}  // namespace

void score_joint(Context& context, const Batch& batch, const Joint& joint, Arcs arcs) {
  check_hidden_size(joint);
  const CellList list = list_real_cells(context, batch);
  const Projection projection = lay_out_projection(context, batch, joint, false);
  const int picks = SoftmaxParts::kDuration + batch.durations;
  const int64_t softmax_bytes = picks * sizeof(Real) + projection.padded_columns / 64 * sizeof(ExpSum<Real>);
  const Chunks chunks(batch, list, joint.hidden * sizeof(Scalar) + sizeof(Row) + softmax_bytes);
  const int64_t capacity = chunks.capacity;
  Row* rows = context.scratch<Row>(capacity);
  Scalar* hidden = context.scratch<Scalar>(capacity * joint.hidden);
  const Product<SoftmaxParts> logits({hidden, chunks.capacity, joint.hidden},
                                     {projection.weight, projection.padded_columns, joint.hidden}, joint.allow_tf32);
  const int column_tiles = logits.tiling.column_tiles;
  const SoftmaxParts softmax{batch.tokens,
                             batch.durations,
                             batch.blank,
                             chunks.capacity,
                             rows,
                             joint.keep_scale,
                             projection.token_bias,
                             context.scratch<ExpSum<Real>>(capacity * column_tiles),
                             context.scratch<Real>(capacity * picks)};
  chunks.for_each([&](Chunk chunk) {
    compute_hidden(context, batch, joint, list, chunk, {}, nullptr, rows, hidden);
    logits.run(context, chunk, softmax);
    launch(context, arcs_kernel, {capacity / kThreads, kThreads}, batch, static_cast<const Scalar*>(joint.bias), chunk,
           softmax, column_tiles, arcs);
  });
}

void compute_joint_gradients(Context& context, const Batch& batch, const Upstream& upstream, const Joint& joint,
                             Real skip_tolerance, JointGradients gradients) {
  check_hidden_size(joint);
  const CellList list = list_cells_that_matter(context, batch, upstream, skip_tolerance);
  const Projection projection = lay_out_projection(context, batch, joint, gradients.encoder);
  Real* unit = context.scratch<Real>(1);
  launch(context, gradient_unit_kernel, {1, kWarp}, batch.items, upstream, unit);

  const int columns = projection.padded_columns;
  const Chunks chunks(batch, list, (joint.hidden + columns) * sizeof(Scalar) + sizeof(Row));
  const int64_t capacity = chunks.capacity;
  Row* rows = context.scratch<Row>(capacity);
  // d_hidden takes the place of hidden, once the weight's gradient has used that.
  Scalar* hidden = context.scratch<Scalar>(capacity * joint.hidden);
  Scalar* d_logits = context.scratch<Scalar>(capacity * columns);
  const Matrix hidden_matrix{hidden, chunks.capacity, joint.hidden}, d_logit_matrix{d_logits, chunks.capacity, columns};
  const Product<LogitGradient> logits(hidden_matrix, {projection.weight, columns, joint.hidden}, joint.allow_tf32);
  const Product<ParameterGradient> parameters(d_logit_matrix, hidden_matrix, joint.allow_tf32);
  std::optional<Product<HiddenGradient>> inputs;
  if (gradients.encoder) {
    inputs.emplace(d_logit_matrix, Matrix{projection.transposed, projection.padded_hidden, columns}, joint.allow_tf32);
  }
  const Totals totals = start_totals(context, batch, joint, gradients, parameters.tiling.splits);

  chunks.for_each([&](Chunk chunk) {
    compute_hidden(context, batch, joint, list, chunk, upstream, unit, rows, hidden);
    logits.run(context, chunk, {batch, upstream, rows, joint.keep_scale, projection.token_bias, d_logits, columns});
    if (gradients.weight)
      parameters.run(context, chunk, {totals.weight.sums, totals.bias.sums, batch.columns(), joint.hidden});
    if (inputs) {
      inputs->run(context, chunk, {hidden, joint.hidden, kHiddenShrink});
      sum_hidden_gradient(context, batch, joint, list, chunk, rows, hidden, totals.encoder.sums, totals.predictor.sums);
    }
  });
  launch(context, deliver_kernel, {multiprocessors() * 8, kThreads}, totals, unit);
}

}  // namespace seqtrain::rnnt
