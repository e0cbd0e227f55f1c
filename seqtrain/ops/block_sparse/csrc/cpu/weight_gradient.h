// dW[r, c] = scale * gate[r, c] * sum over the pairs' tokens of dy[r] x[c]^T
//
// The tokens of all pairs go in chunks. First the threads pack a chunk as words, block of features by block, so that
// a weight block's two operands are contiguous. Then they share out the weight blocks evenly, and add the chunk's sum
// to each. The order of a sum does not depend on the number of threads.
#pragma once

#include "operands.h"

namespace seqtrain::block_sparse {

template <int kSize, int kDepth>
class WeightSum {
 public:
  // A step of the sum covers kDepth tokens.
  WeightSum(Context& context, const WeightGradient& job, int64_t steps)
      : job_(job),
        list_(context, {.layout = job.layout, .gate = job.gate}),
        capacity_(lesser<int64_t>(steps, kChunkSteps)),
        remaining_(steps),
        x_(context.scratch<Real>(int64_t(job.layout.columns) * capacity_ * kLine)),
        dy_(context.scratch<Real>(int64_t(job.layout.rows) * capacity_ * kSize)),
        partial_(job.wide ? static_cast<Real*>(job.result)
                          : context.scratch<Real>(steps > capacity_ ? job.layout.blocks * kArea : 0)) {
    if constexpr (kLine != kSize) std::fill_n(x_, int64_t(job.layout.columns) * capacity_ * kLine, Real(0));
    if (job.gate && !job.accumulate) zero_skipped_blocks();
  }

  void add(const Pair& pair) {
    for (int64_t token = 0; token < pair.x.tokens;) {
      const int count = lesser<int64_t>((capacity_ - filled_) * kDepth, pair.x.tokens - token),
                steps = ceil_div(count, kDepth);
      pack_blocks(pair.x, token, count, x_, kLine);
      pack_blocks(pair.dy, token, count, dy_, kSize);
      token += count, filled_ += steps, remaining_ -= steps;
      if (filled_ == capacity_ || remaining_ == 0) add_chunk();
    }
  }

 private:
  static constexpr int kChunkSteps = 256;
  static constexpr int kLine = greater(kSize, kLanes);  // a packed step of x fills whole vectors
  static constexpr int kVectors = lesser(kLine / kLanes, 2), kHeight = lesser(kSize, 2 * kTileHeight / kVectors);
  static constexpr int64_t kArea = kSize * kSize;

  void zero_skipped_blocks() const {
    const int64_t bytes = kArea * (job_.wide ? sizeof(Real) : sizeof(Scalar));
    at::parallel_for(0, job_.layout.blocks, rows_per_thread(kArea), [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) {
        if (job_.gate[block] == 0) std::memset(static_cast<char*>(job_.result) + block * bytes, 0, bytes);
      }
    });
  }

  void pack_blocks(const Features& source, int64_t token, int count, Real* packed, int line) const {
    // A few tokens at a time, so that the source is read along its lines.
    const int run = source.first ? count : 8;
    at::parallel_for(0, source.width / kSize, rows_per_thread(count * kSize), [&](int64_t begin, int64_t end) {
      for (int done = 0; done < count; done += run) {
        for (int64_t block = begin; block < end; ++block) {
          Real* to = packed + (block * capacity_ + filled_ + done / kDepth) * line;
          pack<kDepth>(source, token + done, lesser(run, count - done), block * kSize, kSize, false, to, line);
        }
      }
    });
  }

  void add_chunk() {
    Scalar* rounded = job_.wide ? nullptr : static_cast<Scalar*>(job_.result);
    const auto add_blocks = [&](const auto* before, auto* after) {
      at::parallel_for(0, list_.size(), rows_per_thread(kArea * filled_ / kLanes), [&](int64_t begin, int64_t end) {
        for (int index = begin; index < end; ++index) add_block(list_[index], before, after);
      });
    };
    // Between chunks the sums stay Reals.
    const auto add_onto = [&](const auto* before) {
      rounded&& remaining_ == 0 ? add_blocks(before, rounded) : add_blocks(before, partial_);
    };
    if (rounded && !started_ && job_.accumulate)
      add_onto(rounded);
    else
      add_onto(started_ || job_.accumulate ? partial_ : nullptr);
    started_ = true, filled_ = 0;
  }

  // after = before + the chunk's share, where a null `before` stands for zeros.
  template <typename Before, typename After>
  void add_block(const BlockList::Entry& entry, const Before* before, After* after) const {
    constexpr int kCount = lesser(kSize, kLanes);
    const Real* x = x_ + int64_t(entry.input) * capacity_ * kLine;
    const Real* dy = dy_ + int64_t(entry.output) * capacity_ * kSize;
    const Vector factor(job_.scale * (job_.gate ? job_.gate[entry.block] : 1));
    for (int column = 0; column < kSize; column += kVectors * kLanes) {
      for (int row = 0; row < kSize; row += kHeight) {
        Tile<kHeight, kVectors> tile;
        tile.template add_product<kDepth>(dy + row, 1, kSize, x + column, kLine, filled_);
        const int64_t corner = entry.block * kArea + row * kSize + column;
        tile.for_each([&](int i, int j, Vector& sum) {
          const int64_t at = corner + i * kSize + j;
          store_reals(after + at, at::vec::fmadd(sum, factor, before ? load_reals(before + at, kCount) : Vector(0)),
                      kCount);
        });
      }
    }
  }

  const WeightGradient& job_;
  const BlockList list_;
  const int capacity_;
  int64_t remaining_;
  Real *x_, *dy_;  // (blocks of features, capacity, line)
  Real* partial_;
  int filled_ = 0;
  bool started_ = false;
};

void differentiate_weight(Context& context, const WeightGradient& gradient, std::span<const Pair> pairs) {
  with_size_and_depth(gradient.layout, [&]<int kSize, int kDepth> {
    int64_t steps = 0;
    for (const Pair& pair : pairs) steps += ceil_div(pair.x.tokens, kDepth);
    WeightSum<kSize, kDepth> sum(context, gradient, steps);
    for (const Pair& pair : pairs) sum.add(pair);
  });
}

}  // namespace seqtrain::block_sparse
