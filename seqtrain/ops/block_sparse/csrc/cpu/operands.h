// What the product and the weight gradient share: their operands packed as words, and the list of live blocks.
#pragma once

#include "../kernels.h"
#include "cpu/tiles.h"

namespace seqtrain::block_sparse {

// Calls body.operator()<value>(), where the value is one of kValues.
template <int... kValues, typename Body>
SEQTRAIN_INLINE void with_constant(int value, Body body) {
  ((value == kValues && (body.template operator()<kValues>(), true)) || ...);
}

template <typename Body>
void with_size_and_depth(const Layout& layout, Body body) {
  with_word_depth([&]<int kDepth> {
    with_constant<8, 16, 32, 64, 128>(layout.size, [&]<int kSize> { body.template operator()<kSize, kDepth>(); });
  });
}

template <int kDepth>
SEQTRAIN_INLINE void pack_lines(const Scalar* from, int64_t from_stride, Real* to, int to_stride, int lines,
                                int length) {
  if constexpr (kDepth == 1)
    copy_lines(from, from_stride, to, to_stride, lines, length);
  else
    pair_lines(from, from_stride, to, to_stride, lines, length);
}

// Packs a part of `source` as words, for a sum over its features or over its tokens. Each of the sum's steps gets a
// line.
template <int kDepth>
void pack(const Features& source, int64_t token, int tokens, int feature, int features, bool over_features, Real* to,
          int to_stride) {
  const Scalar* from = static_cast<const Scalar*>(source.data) +
                       (source.first ? feature * source.stride + token : token * source.stride + feature);
  const int lines = source.first ? features : tokens, length = source.first ? tokens : features;
  if (source.first != over_features) {
    using Word = std::conditional_t<kDepth == 1, Scalar, Real>;
    copy_transposed(reinterpret_cast<const Word*>(from), source.stride / kDepth, to, to_stride, lines, length / kDepth);
  } else {
    pack_lines<kDepth>(from, source.stride, to, to_stride, lines, length);
  }
}

// The blocks of a product's every output block in turn, without those that it skips.
class BlockList {
 public:
  struct Entry {
    int block, output, input;
  };

  BlockList(Context& context, const Product& product)
      : entries_(context.scratch<Entry>(product.layout.blocks + 1)),
        starts_(context.scratch<int>(product.output_blocks() + 1)) {
    int count = 0;
    for (int output = 0; output < product.output_blocks(); ++output) {
      starts_[output] = count;
      for (int input = 0; input < product.input_blocks(); ++input) {
        // Writing every candidate spares a branch that a random layout makes unpredictable.
        entries_[count] = {product.live_block(output, input), output, input};
        count += entries_[count].block != kAbsent;
      }
    }
    starts_[product.output_blocks()] = size_ = count;
    entries_[count] = {};  // lets the last entry look ahead
  }

  int size() const { return size_; }
  const Entry& operator[](int index) const { return entries_[index]; }
  std::span<const Entry> of(int output) const { return {entries_ + starts_[output], entries_ + starts_[output + 1]}; }

 private:
  Entry* entries_;
  int* starts_;
  int size_;
};

}  // namespace seqtrain::block_sparse
