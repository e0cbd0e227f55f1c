// hidden = dropout(activation(encoder[t] + predictor[u])) for a chunk's cells, one row each.
// Dropout's scale is left to whatever uses the rows, so that 16-bit units can be handled in pairs.
// A block looks up 128 rows' cells; then each thread keeps one 16-byte column and walks down the rows.
#pragma once

#include "cell_list.cuh"

namespace seqtrain::rnnt {
namespace {

// What the matrix kernels need to know about a row, in one place so that they can fetch it early.
struct alignas(16) Row {
  int item, t, u, label;  // item is -1 in the rows that fill up a chunk
  // Backward only: the row's gradient is scale * exp(logit) * 2^offset, but for the blank's and the label's.
  Real offset, scale, d_blank, d_label;
};

__device__ __forceinline__ Real joint_tanh(Real x) {
  if constexpr (!kHalfPrecision) return tanh(x);
  // Good to 2^-11, which is as fine as the result is rounded to.
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(float(x)));
  return result;
}

template <bool kRelu, int kUnits>
__device__ __forceinline__ Pack<Scalar, kUnits> activate(Pack<Scalar, kUnits> frame, Pack<Scalar, kUnits> position) {
  if constexpr (kRelu && kHalfPrecision) {
    const auto ones = Pack<Scalar, 2>::from([](int) { return Real(1); });
#pragma unroll
    for (int i = 0; i < kUnits / 2; ++i) frame.set_pair(i, __hfma2_relu(frame.pair(i), ones.pair(0), position.pair(i)));
    return frame;
  }
  return Pack<Scalar, kUnits>::from(
      [&](int j) { return kRelu ? greater(frame[j] + position[j], Real(0)) : joint_tanh(frame[j] + position[j]); });
}

template <bool kRelu, int kUnits>
__device__ __forceinline__ Pack<Real, kUnits> through_activation(Pack<Scalar, kUnits> gradient,
                                                                 Pack<Scalar, kUnits> frame,
                                                                 Pack<Scalar, kUnits> position) {
  if constexpr (kRelu && kHalfPrecision) {
#pragma unroll
    for (int i = 0; i < kUnits / 2; ++i) gradient.words[i] &= __hgt2_mask(frame.pair(i), __hneg2(position.pair(i)));
  }
  return Pack<Real, kUnits>::from([&](int j) {
    if constexpr (kRelu) return kHalfPrecision || frame[j] + position[j] > 0 ? gradient[j] : Real(0);
    const Real output = joint_tanh(frame[j] + position[j]);
    return gradient[j] * (1 - output * output);
  });
}

// The dropout mask of kUnits consecutive hidden units, in any cell.
template <bool kDropout, int kUnits>
struct UnitMask {
  uint32_t pair_keys[kUnits / 2], drop_below;

  __device__ UnitMask(const Joint& joint, const DropoutKeys& keys, int first_unit) : drop_below(joint.drop_below) {
#pragma unroll
    for (int i = 0; i < kUnits / 2; ++i) pair_keys[i] = keys.pair(first_unit / 2 + i);
  }

  __device__ __forceinline__ Pack<Scalar, kUnits> operator()(Pack<Scalar, kUnits> units, uint32_t cell_key) const {
    if constexpr (!kDropout) {
      return units;
    } else if constexpr (kHalfPrecision) {
#pragma unroll
      for (int i = 0; i < kUnits / 2; ++i)
        units.words[i] &= spread_signs(DropoutKeys::keep_bits(cell_key, pair_keys[i], drop_below));
      return units;
    } else {
      return Pack<Scalar, kUnits>::from(
          [&](int j) { return DropoutKeys::keeps(cell_key, pair_keys[j / 2], j, drop_below) ? units[j] : 0; });
    }
  }
};

// Calls body(relu, dropout) with compile-time flags.
template <typename Body>
void with_joint_kind(const Joint& joint, Body body) {
  with_constant(joint.relu, [&](auto relu) { with_constant(joint.seed, [&](auto dropout) { body(relu, dropout); }); });
}

constexpr int kHiddenRows = 128;
constexpr int kHiddenThreads = 256;

// `unit` divides the upstream gradient; it and `upstream` are used only if `unit` is not null.
template <bool kRelu, bool kDropout>
__global__ void __launch_bounds__(kHiddenThreads)
    hidden_kernel(Batch batch, Joint joint, CellList list, Chunk chunk, Upstream upstream, const Real* unit, Row* rows,
                  Scalar* __restrict__ hidden) {
  using Vector = Pack<Scalar, kVector>;
  struct alignas(16) Source {
    int frame, position;
    uint32_t key;
  };
  __shared__ Source sources[kHiddenRows];
  await_previous_kernel();
  const int first_row = blockIdx.x * kHiddenRows, count = chunk.rows();
  if (first_row >= round_up(count, Chunk::kAlignment)) return;
  const DropoutKeys keys(kDropout ? joint.seed : nullptr);

  if (const int index = threadIdx.y * blockDim.x + threadIdx.x; index < kHiddenRows) {
    Row row{-1, 0, 0, -1, -kInfinity, 0, 0, 0};
    if (first_row + index < count) {
      const int64_t number = chunk.first + first_row + index;
      const int frame = list.frame_holding(number);
      row.item = frame / batch.frames;
      row.t = frame % batch.frames;
      row.u = list.spans[frame].begin + int(number - list.starts[frame]);
      row.label = batch.label_at(row.item, row.u);
      if (unit) {
        const Real* record = upstream.record(batch, batch.cell(row.item, row.t, row.u));
        row.offset = fma(record[CellGradient::kShift], -kLog2OfE, log2(record[CellGradient::kWeight]));
        row.scale = upstream.scale(row.item) / *unit;
        row.d_blank = row.scale * upstream.bounded(record[CellGradient::kBlank]);
        row.d_label = row.scale * upstream.bounded(record[CellGradient::kLabel]);
      }
      sources[index] = {row.item / batch.hypotheses * batch.frames + row.t, row.item * batch.positions + row.u,
                        keys.frame(row.item, row.t) ^ keys.position(row.item, row.u)};
    }
    rows[first_row + index] = row;
  }
  __syncthreads();

  const int real_rows = clamped(count - first_row, 0, kHiddenRows);
  for (int column = threadIdx.x * kVector; column < joint.hidden; column += blockDim.x * kVector) {
    const UnitMask<kDropout, kVector> mask(joint, keys, column);
    const Scalar* encoder = static_cast<const Scalar*>(joint.encoder) + column;
    const Scalar* predictor = static_cast<const Scalar*>(joint.predictor) + column;
    Scalar* output = hidden + int64_t(first_row) * joint.hidden + column;
    constexpr int kInFlight = 4;
    for (int first = threadIdx.y; first < real_rows; first += kInFlight * blockDim.y) {
      Vector frames[kInFlight], positions[kInFlight];
      uint32_t cell_keys[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const Source source = sources[lesser<int>(first + i * blockDim.y, real_rows - 1)];
        frames[i] = Vector::load(encoder + int64_t(source.frame) * joint.hidden);
        positions[i] = Vector::load(predictor + int64_t(source.position) * joint.hidden);
        cell_keys[i] = source.key;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int row = first + i * blockDim.y;
        if (row >= real_rows) break;
        mask(activate<kRelu>(frames[i], positions[i]), cell_keys[i]).store(output + row * joint.hidden);
      }
    }
    for (int row = real_rows + threadIdx.y; row < kHiddenRows; row += blockDim.y)
      Vector{}.store(output + row * joint.hidden);
  }
}

void compute_hidden(Context& context, const Batch& batch, const Joint& joint, const CellList& list, Chunk chunk,
                    const Upstream& upstream, const Real* unit, Row* rows, Scalar* hidden) {
  const int vectors = joint.hidden / kVector, across = ceil_div(vectors, ceil_div(vectors, kHiddenThreads));
  const Grid grid{chunk.capacity / kHiddenRows, dim3(across, kHiddenThreads / across)};
  with_joint_kind(joint, [&](auto relu, auto dropout) {
    launch(context, hidden_kernel<decltype(relu)::value, decltype(dropout)::value>, grid, batch, joint, list, chunk,
           upstream, unit, rows, hidden);
  });
}

}  // namespace
}  // namespace seqtrain::rnnt
