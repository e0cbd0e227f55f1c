// output[o] = bias[o] + sum over the live blocks of gate * W input[i], with W transposed for dx.
//
// Tokens go in panels, which a thread packs as words and keeps while it takes runs of output blocks in turn.
// A wide panel has its tokens along the vectors, so that one tile shape suits every block size and the weight is read
// as it is stored, in either direction. One or two tokens would leave those lanes idle, so a narrow panel has its
// features along the vectors instead. One thread sums an output block, in a fixed order.
#pragma once

#include "operands.h"

namespace seqtrain::block_sparse {

constexpr int kWideTokens = kTileVectors * kLanes, kNarrowTokens = 2;
// Of a shared panel: enough to even out the threads' loads, and few enough that they seldom meet at a cache line.
constexpr int kPartsPerThread = 4;

template <int kSize, int kDepth>
class Panel {
 public:
  Panel(const Product& job, const BlockList& list, Real* inputs) : job_(job), list_(list), inputs_(inputs) {}

  void load(int64_t token) {
    if (token == token_) return;
    token_ = token;
    tokens_ = lesser<int64_t>(kWideTokens, job_.input.tokens - token);
    narrow_ = kSize >= kLanes && tokens_ <= kNarrowTokens;
    const int width = job_.input.width, lanes = round_up(tokens_, kLanes);
    if (narrow_) return pack<1>(job_.input, token, tokens_, 0, width, false, inputs_, width);
    // Whatever idle lanes held might be subnormal, which is slow.
    if (lanes != tokens_) std::fill_n(inputs_, int64_t(width) / kDepth * lanes, Real(0));
    pack<kDepth>(job_.input, token, tokens_, 0, width, true, inputs_, lanes);
  }

  void compute(int output) {
    const int64_t stride = int64_t(job_.output_blocks()) * kSize;
    Scalar* destination = static_cast<Scalar*>(job_.output) + token_ * stride + output * kSize;

    Real bias[kSize] = {};
    if (job_.bias) copy_lines(static_cast<const Scalar*>(job_.bias) + output * kSize, 0, bias, 0, 1, kSize);
    if (narrow_) {
      copy_lines(bias, 0, totals_, kSize, tokens_, kSize);
      if constexpr (kSize >= kLanes) add_narrow(list_.of(output));
      return copy_lines(totals_, kSize, destination, stride, tokens_, kSize);
    }
    const int lanes = round_up(tokens_, kLanes);
    for (int row = 0; row < kSize; ++row) {
      for (int lane = 0; lane < lanes; lane += kLanes) Vector(bias[row]).store(totals_ + row * lanes + lane);
    }
    with_constant<1, 2, kTileVectors>(lanes / kLanes, [&]<int kVectors> {
      job_.transposed ? add_wide<kVectors, true>(list_.of(output)) : add_wide<kVectors, false>(list_.of(output));
    });
    copy_transposed(totals_, lanes, destination, stride, kSize, tokens_);
  }

 private:
  using Entry = BlockList::Entry;

  const Scalar* weight(const Entry& entry) const {
    return static_cast<const Scalar*>(job_.weight) + int64_t(entry.block) * kSize * kSize;
  }

  Real gate(const Entry& entry) const { return job_.gate ? job_.gate[entry.block] : 1; }

  template <int kVectors, bool kTransposed>
  __attribute__((noinline)) void add_wide(std::span<const Entry> entries) {
    constexpr int kStride = kVectors * kLanes, kSteps = kSize / kDepth;
    constexpr int kRow = kTransposed ? 1 : kSteps, kStep = kTransposed ? kSize : 1;
    // Reals are words as they are stored, and so are pairs that lie along a row.
    constexpr bool kConverts = kDepth == 1 ? !std::is_same_v<Scalar, Real> : kTransposed;
    alignas(kCacheLine) Real converted[kConverts ? kSteps * kSize : 1];
    for (const Entry& entry : entries) {
      if constexpr (kConverts) pack_lines<kDepth>(weight(entry), kSize, converted, kSize, kSize, kSize);
      const Real* block = kConverts ? converted : reinterpret_cast<const Real*>(weight(entry));
      const Real* input = inputs_ + int64_t(entry.input) * kSteps * kStride;
      for (int row = 0; row < kSize; row += kTileHeight) {
        prefetch(weight((&entry)[1]) + row * kSize, kTileHeight * kSize);
        Tile<kTileHeight, kVectors> tile;
        tile.template add_product<kDepth>(block + row * kRow, kRow, kStep, input, kStride, kSteps);
        tile.add_to(totals_ + row * kStride, kStride, gate(entry));
      }
    }
  }

  void add_narrow(std::span<const Entry> entries) {
    with_constant<1, kNarrowTokens>(tokens_, [&]<int kTokens> {
      job_.transposed ? add_weight_rows<kTokens>(entries) : add_dots<kTokens>(entries);
    });
  }

  // dx is a sum of the weight's rows.
  template <int kTokens>
  void add_weight_rows(std::span<const Entry> entries) {
    constexpr int kVectors = lesser(kSize / kLanes, kTileHeight / 2);
    for (const Entry& entry : entries) {
      prefetch(weight((&entry)[1]), kSize * kSize);
      for (int column = 0; column < kSize; column += kVectors * kLanes) {
        Tile<kTokens, kVectors> tile;
        tile.add_product(inputs_ + entry.input * kSize, job_.input.width, 1, weight(entry) + column, kSize, kSize);
        tile.add_to(totals_ + column, kSize, gate(entry));
      }
    }
  }

  // y holds dot products with the weight's rows, whose lanes are added up once, after the last block.
  template <int kTokens>
  void add_dots(std::span<const Entry> entries) {
    constexpr int kStride = kTokens * kLanes;
    alignas(kCacheLine) Real lanes[kSize * kStride] = {};
    for (const Entry& entry : entries) {
      for (int row = 0; row < kSize; row += kTileHeight) {
        prefetch(weight((&entry)[1]) + row * kSize, kTileHeight * kSize);
        Tile<kTileHeight, kTokens> tile;
        tile.add_dots(weight(entry) + row * kSize, kSize, inputs_ + entry.input * kSize, job_.input.width, kSize);
        tile.add_to(lanes + row * kStride, kStride, gate(entry));
      }
    }
    for (int row = 0; row < kSize; ++row) {
      for (int token = 0; token < kTokens; ++token)
        totals_[token * kSize + row] +=
            fold_lanes(Vector::loadu(lanes + row * kStride + token * kLanes), std::plus<Real>());
    }
  }

  const Product& job_;
  const BlockList& list_;
  Real* inputs_;  // (steps, lanes), or (tokens, features) if narrow
  int64_t token_ = -1;
  int tokens_ = 0;
  bool narrow_ = false;
  alignas(kCacheLine) Real totals_[kSize * kWideTokens];  // (features, lanes), or the same
};

void multiply(Context& context, const Product& product) {
  const BlockList list(context, product);
  const int outputs = product.output_blocks(), size = product.layout.size;
  const int64_t tokens = product.input.tokens, panels = ceil_div(tokens, kWideTokens);
  const int64_t vector_steps = ceil_div(tokens, kLanes) * (int64_t(list.size()) * size + outputs * kLanes) * size;
  const int threads = clamped<int64_t>(vector_steps / (4 * kThreadGrain), 1, at::get_num_threads());
  const int64_t room = int64_t(product.input.width) * round_up(lesser<int64_t>(tokens, kWideTokens), kLanes);
  Real* inputs = context.scratch<Real>(threads * room);
  // A task is a whole panel while each thread can expect another, since sharing a panel means packing it twice.
  const int64_t whole_panels = greater<int64_t>(panels - threads, 0) / threads * threads;
  const int parts = lesser(outputs, kPartsPerThread * threads);
  const int64_t tasks = whole_panels + (panels - whole_panels) * parts;
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, threads, 1, [&](int64_t thread, int64_t) {
    with_size_and_depth(product.layout, [&]<int kSize, int kDepth> {
      Panel<kSize, kDepth> panel(product, list, inputs + thread * room);
      for (int64_t task; (task = next++) < tasks;) {
        const bool whole = task < whole_panels;
        const int64_t shared = task - whole_panels, part = shared % parts;
        panel.load((whole ? task : whole_panels + shared / parts) * kWideTokens);
        const int begin = whole ? 0 : part * outputs / parts, end = whole ? outputs : (part + 1) * outputs / parts;
        for (int output = begin; output < end; ++output) panel.compute(output);
      }
    });
  });
}

}  // namespace seqtrain::block_sparse
