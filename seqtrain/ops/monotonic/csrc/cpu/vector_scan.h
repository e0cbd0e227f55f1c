// Scans along a row, a vector at a time: within a vector by doubling, and between vectors through one carried value.
#pragma once

#include <cstring>
#include <utility>

#include "cpu/vectors.h"

namespace seqtrain::monotonic {

// Lane i of the result is lane Pick{}(i) of a followed by b. at::vec has no such shuffle, but the compilers do.
template <typename Pick>
SEQTRAIN_INLINE Vector shuffle(const Vector& a, const Vector& b) {
  using Native [[gnu::vector_size(sizeof(Vector))]] = Real;
  Native first, second;
  a.store(&first);
  b.store(&second);
  const Native result = [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(first, second, Pick{}(kLane)...);
#else
    return __builtin_shuffle(first, second, decltype(first < second){Pick{}(kLane)...});
#endif
  }(std::make_integer_sequence<int, kLanes>());
  return Vector::loadu(&result);
}

template <bool kLeftward>
struct Direction {
  // Each lane gets the value from kDistance lanes earlier in this direction, or else `fill`.
  template <int kDistance>
  SEQTRAIN_INLINE static Vector earlier(const Vector& values, const Vector& fill) {
    return shuffle<Earlier<kDistance>>(values, fill);
  }
  SEQTRAIN_INLINE static Vector last(const Vector& values) { return shuffle<Last>(values, values); }

  // Calls body(distance) with 1, 2, 4 and so on as compile-time constants.
  template <int kDistance = 1, typename Body>
  SEQTRAIN_INLINE static void doubling(Body body) {
    if constexpr (kDistance < kLanes) {
      body(std::integral_constant<int, kDistance>());
      doubling<2 * kDistance>(body);
    }
  }

 private:
  template <int kDistance>
  struct Earlier {
    constexpr int operator()(int lane) const {
      const int source = kLeftward ? lane + kDistance : lane - kDistance;
      return 0 <= source && source < kLanes ? source : kLanes + lane;
    }
  };
  struct Last {
    constexpr int operator()(int) const { return kLeftward ? 0 : kLanes - 1; }
  };
};

// A running value in each lane, without and with that lane's own step.
struct Scanned {
  Vector before, after;
};

// x = scale * x + offset, from x = 0.
template <bool kLeftward>
class Recurrence : Direction<kLeftward> {
 public:
  SEQTRAIN_INLINE Scanned operator()(Vector scale, Vector offset) {
    this->doubling([&](auto distance) {
      offset = at::vec::fmadd(scale, Direction<kLeftward>::template earlier<distance>(offset, Vector(0)), offset);
      scale = scale * Direction<kLeftward>::template earlier<distance>(scale, Vector(1));
    });
    const Vector after = at::vec::fmadd(scale, carried_, offset), before = this->template earlier<1>(after, carried_);
    carried_ = this->last(after);
    return {before, after};
  }

 private:
  Vector carried_ = Vector(0);
};

using Rightward = Recurrence<false>;
using Leftward = Recurrence<true>;

// for_each_vector, from the row's end.
template <typename Body>
SEQTRAIN_INLINE void for_each_vector_leftward(int size, Body body) {
  int offset = size / kLanes * kLanes;
  if (offset < size) body(offset, size - offset);
  for (offset -= kLanes; offset >= 0; offset -= kLanes) body(offset, kLanes);
}

}  // namespace seqtrain::monotonic
