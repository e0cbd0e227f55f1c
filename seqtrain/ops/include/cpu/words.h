// The unit that a tile multiplies: a word, which is one Real, or with kDepth = 2 the bits of two bfloat16 numbers that
// follow each other in a sum. AMD's AVX-512 multiplies and adds such pairs in float32 as fast as single numbers.
#pragma once

#include "cpu/vectors.h"

namespace seqtrain {

// Calls body.operator()<kDepth>() for the words that suit this type and processor.
template <typename Body>
void with_word_depth(Body body) {
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (kDType == DType::bfloat16) {
    if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16")) return body.template operator()<2>();
  }
#endif
  body.template operator()<1>();
}

template <int kDepth, typename Words>
SEQTRAIN_INLINE Words multiply_add(const Words& a, const Words& b, const Words& sum) {
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (kDepth == 2) {
    // The intrinsic would need a compiler flag, and so another build for these processors.
    __m512 result = sum;
    asm("vdpbf16ps %2, %1, %0" : "+v"(result) : "v"(__m512(a)), "v"(__m512(b)));
    return result;
  }
#endif
  return at::vec::fmadd(a, b, sum);
}

// Makes a line of words from every two lines of bfloat16 numbers. An odd last line is paired with zeros.
template <typename Word>
SEQTRAIN_INLINE void pair_lines(const Scalar* from, int64_t from_stride, Word* to, int to_stride, int lines,
                                int length) {
  using Words = at::vec::Vectorized<Word>;
  using Bits = at::vec::Vectorized<int32_t>;
  for (int line = 0; line < lines; line += 2, from += 2 * from_stride, to += to_stride) {
    for_each_vector(length, [&](int at, int count) {
      // As a float, a bfloat16 number is the upper half.
      const Words first = load_reals(from + at, count);
      const Words second = line + 1 < lines ? load_reals(from + from_stride + at, count) : Words(0);
      const Bits lowered = (at::vec::cast<int32_t>(first) >> Bits(16)) & Bits(0xffff);
      (at::vec::cast<Word>(lowered) | second).store(to + at, count);
    });
  }
}

}  // namespace seqtrain
