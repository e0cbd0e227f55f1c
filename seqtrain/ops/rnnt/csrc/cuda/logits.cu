// Rows of logits to arcs, and cell gradients back to rows: gradient = weight * exp(logit - shift).
// Both kernels are bound by memory. Up to a warp shares a row, each lane with four 16-byte loads in flight.
// Padding is never read, nor, in the backward pass, are cells that no path visits.
#include "../kernels.h"
#include "cuda/numbers.cuh"

namespace seqtrain::rnnt {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;
using Vector = Pack<Scalar, kVector>;

struct RowLayout {
  int lanes;  // per row
  int blocks_per_item;

  // Lanes take about `rounds` rounds of loads each. Two side by side use a whole 32-byte sector.
  RowLayout(const Batch& batch, int rounds) : lanes(2) {
    while (lanes < kWarp && lanes * rounds * kInFlight * kVector < batch.tokens) lanes *= 2;
    blocks_per_item = ceil_div(batch.item_cells(), kThreads / lanes);
  }
  Grid grid(const Batch& batch) const { return {int64_t(batch.items) * blocks_per_item, kThreads}; }
};

// This thread's share of a row's token columns. Rows start anywhere, so the few elements before the first aligned
// vector and after the last are taken singly.
struct RowShare {
  int item, t, u, lane, lanes, tokens;
  bool exists, real;
  int64_t cell;
  int head, vectors;

  __device__ RowShare(const Batch& batch, RowLayout layout, const Scalar* logits)
      : item(blockIdx.x / layout.blocks_per_item),
        lane(threadIdx.x % layout.lanes),
        lanes(layout.lanes),
        tokens(batch.tokens) {
    const int index = blockIdx.x % layout.blocks_per_item * (kThreads / lanes) + threadIdx.x / lanes;
    t = index / batch.positions;
    u = index % batch.positions;
    exists = t < batch.frames;
    real = t < batch.frames_of(item) && u <= batch.labels_of(item);
    cell = batch.cell(item, t, u);
    head = lesser(int(-reinterpret_cast<uintptr_t>(logits + cell * batch.columns()) % 16 / sizeof(Scalar)), tokens);
    vectors = (tokens - head) / kVector;
  }

  template <typename Body>
  __device__ void for_each_single(Body body) const {
    const int skipped = vectors * kVector;
    for (int i = lane; i < tokens - skipped; i += lanes) body(i < head ? i : i + skipped);
  }

  // Calls body(columns) with the first columns of kInFlight vectors; -1 stands for none.
  template <typename Body>
  __device__ void for_each_round(Body body) const {
    for (int first = lane; first < vectors; first += kInFlight * lanes) {
      int columns[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        columns[i] = first + i * lanes < vectors ? head + (first + i * lanes) * kVector : -1;
      body(columns);
    }
  }
};

__device__ __forceinline__ void load_round(const Scalar* row, const int (&columns)[kInFlight],
                                           Vector (&loaded)[kInFlight]) {
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    loaded[i] = Vector::from([](int) { return -kInfinity; });
    if (columns[i] >= 0) loaded[i] = Vector::load(row + columns[i]);
  }
}

__global__ void __launch_bounds__(kThreads)
    score_kernel(Batch batch, RowLayout layout, const Scalar* __restrict__ logits, bool normalise, Arcs arcs) {
  await_previous_kernel();
  const RowShare share(batch, layout, logits);
  const Scalar* row = logits + share.cell * batch.columns();
  const int label = share.real ? batch.label_at(share.item, share.u) : -1;
  ExpSum<Real> own;
  if (share.real && normalise) {
    share.for_each_round([&](const int (&columns)[kInFlight]) {
      Vector loaded[kInFlight];
      load_round(row, columns, loaded);
      Real values[kInFlight * kVector];
#pragma unroll
      for (int i = 0; i < kInFlight * kVector; ++i) values[i] = loaded[i / kVector][i % kVector];
      own.add(ExpSum<Real>::of(values));
    });
    share.for_each_single([&](int column) { own.add({Real(row[column]), 1}); });
  }
  ExpSum<Real> total{max_across(own.peak, share.lanes)};
  total.sum = sum_across(own.sum * exponential(own.peak - total.shift()), share.lanes);
  if (share.real && share.lane == 0) {
    arcs.store(batch, share.item, share.t, share.u, label, total, normalise,
               [&](int column) { return Real(row[column]); });
  }
}

__global__ void __launch_bounds__(kThreads)
    gradient_kernel(Batch batch, RowLayout layout, Upstream upstream, const Scalar* logits, Scalar* gradient) {
  await_previous_kernel();
  const RowShare share(batch, layout, logits);
  const Scalar* row = logits + share.cell * batch.columns();
  Scalar* result = gradient + share.cell * batch.columns();
  const Real* record = upstream.record(batch, share.cell);
  const Real scale = upstream.scale(share.item);
  const Real weight = share.real ? record[CellGradient::kWeight] : 0;
  if (weight != 0) {
    const Real shift = record[CellGradient::kShift];
    const auto derivative = [&](Real logit) {
      return scale * lesser(weight * exponential(logit - shift), upstream.clamp);
    };
    share.for_each_round([&](const int (&columns)[kInFlight]) {
      Vector loaded[kInFlight];
      load_round(row, columns, loaded);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (columns[i] >= 0) Vector::from([&](int j) { return derivative(loaded[i][j]); }).store(result + columns[i]);
      }
    });
    share.for_each_single([&](int column) { result[column] = Scalar(derivative(Real(row[column]))); });
  } else if (share.exists) {
    for (int i = share.lane; i < share.vectors; i += share.lanes) Vector{}.store(result + share.head + i * kVector);
    share.for_each_single([&](int column) { result[column] = Scalar(Real(0)); });
    for (int k = share.lane; k < batch.durations; k += share.lanes) result[batch.tokens + k] = Scalar(Real(0));
  }
  __syncwarp();
  if (share.real && share.lane == 0) {
    upstream.write_given_columns(batch, record, batch.label_at(share.item, share.u), scale, result);
  }
}

}  // namespace

void score_logits(Context& context, const Batch& batch, const void* logits, bool normalise, Arcs arcs) {
  // A row ends in a long stretch of one lane's work, so a warp should have several rows to share it.
  const RowLayout layout(batch, 4);
  launch(context, score_kernel, layout.grid(batch), batch, layout, static_cast<const Scalar*>(logits), normalise, arcs);
}

void compute_logit_gradient(Context& context, const Batch& batch, const Upstream& upstream, const void* logits,
                            void* gradient) {
  const RowLayout layout(batch, 1);
  launch(context, gradient_kernel, layout.grid(batch), batch, layout, upstream, static_cast<const Scalar*>(logits),
         static_cast<Scalar*>(gradient));
}

}  // namespace seqtrain::rnnt
