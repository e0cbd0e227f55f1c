// Moves Scalars to and from vectors of Reals with no buffer between, so that sums can stay in registers.
#pragma once

#include "cpu/rows.h"

namespace seqtrain {

constexpr int kLanes = Vector::size();

// Lanes from `count` on are zero.
template <typename T, typename V = Vector>
SEQTRAIN_INLINE V load_reals(const T* source, int count) {
  V values;
  if constexpr (std::is_same_v<T, Real>) {
    return load_padded(source, count, 0);
  } else if constexpr (std::is_same_v<T, c10::Half>) {
    if (count == kLanes) return at::vec::load_fp32_from_fp16(source, values), values;
    values = std::get<0>(convert_half_float(at::vec::Vectorized<T>::loadu(source, count)));
  } else {
    if (count == kLanes) return at::vec::load_fp32_from_bf16(source, values), values;
    values = std::get<0>(convert_bfloat16_float(at::vec::Vectorized<T>::loadu(source, count)));
  }
  return values & first_lanes(count);
}

template <typename T, typename V>
SEQTRAIN_INLINE void store_reals(T* destination, const V& values, int count) {
  if constexpr (std::is_same_v<T, Real>) {
    values.store(destination, count);
  } else if constexpr (std::is_same_v<T, c10::Half>) {
    convert_float_half(values, values).store(destination, count);
  } else {
    convert_float_bfloat16(values, values).store(destination, count);
  }
}

}  // namespace seqtrain
