// What bindings, CPU kernels and CUDA kernels all share. Includes no torch or CUDA header.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define SEQTRAIN_INLINE __host__ __device__ __forceinline__
#define SEQTRAIN_UNROLL _Pragma("unroll")
#else
#define SEQTRAIN_INLINE inline __attribute__((always_inline))
#define SEQTRAIN_UNROLL
#endif

namespace seqtrain {

// Each build serves one element type, named by -DSEQTRAIN_DTYPE.
enum class DType { float16, bfloat16, float32, float64 };
constexpr DType kDType = DType::SEQTRAIN_DTYPE;

template <typename Float16, typename BFloat16>
using ScalarAmong = std::conditional_t<kDType == DType::float16, Float16,
                                       std::conditional_t<kDType == DType::bfloat16, BFloat16,
                                                          std::conditional_t<kDType == DType::float32, float, double>>>;

// The type that arithmetic is done in.
using Real = std::conditional_t<kDType == DType::float64, double, float>;
constexpr Real kInfinity = INFINITY;

// An int32 or int64 tensor, read as it is so that no conversion is launched.
struct Indices {
  const void* data;
  bool wide;

  SEQTRAIN_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// One call's stream and scratch memory. The memory is PyTorch's and lives until the call returns.
class Context {
 public:
  void* stream = nullptr;

  template <typename T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }

 protected:
  virtual void* allocate(size_t bytes) = 0;
  ~Context() = default;
};

template <typename T>
SEQTRAIN_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
SEQTRAIN_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// Passes NaN through, unlike fmin and fmax.
template <typename T>
SEQTRAIN_INLINE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <typename T>
SEQTRAIN_INLINE constexpr T ceil_div(T a, int64_t b) {
  return (a + T(b) - 1) / T(b);
}

template <typename T>
SEQTRAIN_INLINE constexpr T round_up(T a, int64_t b) {
  return ceil_div(a, b) * T(b);
}

// The first index of [low, high) at which `holds`, or `high`. It must go on holding from there.
template <typename Predicate>
SEQTRAIN_INLINE int first_where(int low, int high, Predicate holds) {
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (holds(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Calls body(std::integral_constant) with the first of kSmallest, 2 * kSmallest ... kLargest that is at least `size`.
template <int kSmallest, int kLargest, typename Body>
void with_size(int size, Body body) {
  if constexpr (kSmallest < kLargest) {
    if (size > kSmallest) return with_size<2 * kSmallest, kLargest>(size, body);
  }
  body(std::integral_constant<int, kSmallest>());
}

constexpr Real kLog2OfE = 1.4426950408889634;

// In float32 on a GPU these three are the hardware's own, good to about two units in the last place.
SEQTRAIN_INLINE Real power_of_two(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(float(x)));
    return result;
  }
#endif
  return std::exp2(x);
}

SEQTRAIN_INLINE Real exponential(Real x) { return power_of_two(x * kLog2OfE); }

SEQTRAIN_INLINE Real logarithm(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) {
    float result;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(float(x)));
    return result * 0.6931471805599453f;
  }
#endif
  return std::log(x);
}

// A sum of exponentials, kept as exp(peak) * sum so that it cannot overflow. A NaN term makes `sum` NaN.
template <typename Peak>
struct ExpSum {
  Peak peak = -INFINITY;
  Real sum = 0;

  // What to subtract before exponentiating: the peak, unless that would give -inf - -inf.
  SEQTRAIN_INLINE Peak shift() const { return peak == -INFINITY ? Peak(0) : peak; }
  SEQTRAIN_INLINE Peak log() const { return shift() + logarithm(sum); }

  template <int kCount>
  SEQTRAIN_INLINE static ExpSum of(const Peak (&terms)[kCount]) {
    ExpSum result{terms[0], 0};
    SEQTRAIN_UNROLL
    for (int i = 1; i < kCount; ++i) result.peak = higher(result.peak, terms[i]);
    const Peak shift = result.shift();
    SEQTRAIN_UNROLL
    for (int i = 0; i < kCount; ++i) result.sum += exponential(Real(terms[i] - shift));
    return result;
  }

  SEQTRAIN_INLINE void add(const ExpSum& other) {
    const Peak own_peak = peak;
    peak = higher(peak, other.peak);
    sum = sum * exponential(Real(own_peak - shift())) + other.sum * exponential(Real(other.peak - shift()));
  }

 private:
  // Either way a NaN reaches the sum. fmax is one instruction on a GPU, but a library call on a CPU.
  SEQTRAIN_INLINE static Peak higher(Peak a, Peak b) {
#ifdef __CUDA_ARCH__
    return fmax(a, b);
#else
    return greater(a, b);
#endif
  }
};

}  // namespace seqtrain
