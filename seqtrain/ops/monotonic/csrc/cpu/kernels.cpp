// The maths of kernels.h. Threads share out items for the alignment, whose rows are serial, and each scans along its
// row a vector at a time. The soft attention's rows are independent, so there each lane takes a row.
#include "../kernels.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "row_group.h"

namespace seqtrain::monotonic {
namespace {

using Row = std::vector<Real>;

// Probabilities decay through the subnormal range, where x86 arithmetic can be a hundred times slower.
struct FlushSubnormals {
#ifdef __x86_64__
  const unsigned before = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(before | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(before); }
#endif
};

// Calls body(begin, end) on shares of `count` tasks, after checking the lengths.
template <typename Body>
void share_out(const Shape& shape, int64_t count, int64_t task_size, Body body) {
  for (int64_t item = 0; item < shape.items; item += shape.heads) {
    const int64_t length = shape.stated_length(item);
    TORCH_CHECK_VALUE(0 <= length && length <= shape.sources, "source_lengths[", item / shape.heads, "] is ", length,
                      ", outside 0 to ", shape.sources, ", the number of source positions");
  }
  at::parallel_for(0, count, rows_per_thread(task_size), [&](int64_t begin, int64_t end) {
    [[maybe_unused]] const FlushSubnormals flushing;
    body(begin, end);
  });
}

// One array's rows as Reals.
template <typename Data>
class Rows {
 public:
  Rows(const Shape& shape, Data* data) : data_(data), sources_(shape.sources), buffer_(shape.sources) {}

  const Real* operator[](int64_t row) { return buffer_.read(static_cast<const Scalar*>(data_) + row * sources_); }

  // fill(Real*) writes the first `length` values, and the rest become zero.
  template <typename Fill>
  void write(int64_t row, int length, Fill fill) {
    buffer_.write(static_cast<Scalar*>(data_) + row * sources_, [&](Real* values) {
      fill(values);
      std::fill(values + length, values + sources_, Real(0));
    });
  }

 private:
  Data* data_;
  int sources_;
  RowBuffer buffer_;
};

// The probabilities of a row's real positions. Past `uses_p`, which leaves out a position that preserves mass, they
// are 1 and take whatever arrives.
SEQTRAIN_INLINE Vector probabilities(const Real* p, int j, int uses_p) {
  return load_padded(p + j, lesser(uses_p - j, kLanes), 1);
}

SEQTRAIN_INLINE Vector reach(Rightward& passing, const Vector& p, const Vector& previous) {
  const Vector keep = Vector(1) - p;
  return passing(keep, keep * previous).before + previous;
}

SEQTRAIN_INLINE Vector shift_of(const Vector& peak) {
  return Vector::blendv(peak, Vector(0), peak == Vector(-kInfinity));
}

// A softmax's sum is at least 1, unless its window is empty and every term is 0.
SEQTRAIN_INLINE Vector inverse_of_sum(const Vector& sum) { return Vector(1) / at::vec::clamp_min(sum, Vector(1)); }

// A RowGroup's arrays. Padding has an energy of -inf and is otherwise zero, and so changes nothing.
struct Columns {
  explicit Columns(int sources) : stride(round_up(sources, kLanes)), storage(5 * stride) {}

  int64_t stride;
  std::vector<Vector> storage;
  Vector *alpha = storage.data(), *energy = alpha + stride, *gradient = energy + stride, *result = gradient + stride,
         *d_alpha = result + stride;
};

// Keeps each position's share in `result`, and its rest in `energy`, between the two passes.
template <bool kBackward>
void look_back(const Columns& columns, int length, auto prefetch) {
  const auto& [stride, storage, alpha, energy, gradient, result, d_alpha] = columns;
  Vector peak(-kInfinity), sum(0), mean(0);
  for (int j = 0; j < length; ++j) {
    prefetch(j);
    // One of the old peak and the new energy is the new peak, so only the other needs an exponential.
    const Vector rises = energy[j] > peak, lower = Vector::blendv(energy[j], peak, rises);
    peak = at::vec::clamp_min(energy[j], peak);
    const Vector ratio = flushed_exp(lower - shift_of(peak));
    const Vector own = Vector::blendv(ratio, Vector(1), rises), earlier = sum * Vector::blendv(Vector(1), ratio, rises);
    sum = own + earlier;
    const Vector inverse = inverse_of_sum(sum), share = own * inverse, rest = earlier * inverse;
    result[j] = share, energy[j] = rest;
    if (kBackward) d_alpha[j] = mean = at::vec::fmadd(rest, mean, share * gradient[j]);
  }
  Vector later(0), later_weighted(0);
  for (int j = length - 1; j >= 0; --j) {
    const Vector share = result[j], rest = energy[j];
    if (kBackward) {
      result[j] = energy_gradient(share, alpha[j], gradient[j], d_alpha[j], later, later_weighted);
      later_weighted = rest * at::vec::fmadd(alpha[j], d_alpha[j], later_weighted);
    } else {
      result[j] = share * (later + alpha[j]);
    }
    later = rest * (later + alpha[j]);
  }
}

// `terms` has room for a window.
template <bool kBackward>
void add_up_windows(const Columns& columns, int length, int chunk_size, Vector* terms, auto prefetch) {
  const auto& [stride, storage, alpha, energy, gradient, result, d_alpha] = columns;
  for (int k = 0; k < length; ++k) {
    prefetch(k);
    const int size = lesser(chunk_size, k + 1);
    Vector peak = energy[k], sum(0), weighted(0);
    for (int back = 1; back < size; ++back) peak = at::vec::clamp_min(energy[k - back], peak);
    const Vector shift = shift_of(peak);
    for (int back = 0; back < size; ++back) {
      const Vector term = terms[back] = flushed_exp(energy[k - back] - shift);
      sum = sum + term;
      if (kBackward) weighted = at::vec::fmadd(term, gradient[k - back], weighted);
    }
    const Vector inverse = inverse_of_sum(sum), weight = alpha[k] * inverse, mean = weighted * inverse;
    if (kBackward) d_alpha[k] = mean;
    result[k] = Vector(0);
    for (int back = 0; back < size; ++back) {
      const Vector factor = kBackward ? weight * (gradient[k - back] - mean) : weight;
      result[k - back] = at::vec::fmadd(terms[back], factor, result[k - back]);
    }
  }
}

// A chunk size of 0 is infinite lookback.
template <bool kBackward>
void attend(const Shape& shape, int chunk_size, const Attention& arrays) {
  const int64_t group_cost = int64_t(kLanes) * shape.sources * greater(chunk_size, 1);
  share_out(shape, ceil_div(shape.rows(), kLanes), group_cost, [&](int64_t begin, int64_t end) {
    const Columns columns(shape.sources);
    std::vector<Vector> terms(chunk_size);
    for (int64_t index = begin; index < end; ++index) {
      const RowGroup group(shape, index);
      group.read(arrays.alpha, 0, columns.alpha);
      group.read(arrays.energy, -kInfinity, columns.energy);
      if (kBackward) group.read(arrays.gradient, 0, columns.gradient);
      // Inlined, or GCC takes a function that only prefetches for one that does nothing.
      const auto prefetch = [&](int column) __attribute__((always_inline)) {
        group.prefetch(arrays.alpha, 1, column), group.prefetch(arrays.energy, 1, column);
        group.prefetch(arrays.result, 0, column);
        if (kBackward) group.prefetch(arrays.gradient, 1, column), group.prefetch(arrays.d_alpha, 0, column);
      };
      if (chunk_size) {
        add_up_windows<kBackward>(columns, group.longest(), chunk_size, terms.data(), prefetch);
      } else {
        look_back<kBackward>(columns, group.longest(), prefetch);
      }
      group.write(columns.result, arrays.result);
      if (kBackward) group.write(columns.d_alpha, arrays.d_alpha);
    }
  });
}

}  // namespace

void align(Context&, const Shape& shape, bool preserve_mass, const void* all_p, void* all_alpha) {
  share_out(shape, shape.items, int64_t(shape.targets) * shape.sources, [&](int64_t begin, int64_t end) {
    Rows p_rows(shape, all_p);
    Rows alpha_rows(shape, all_alpha);
    for (int64_t item = begin; item < end; ++item) {
      const int length = int(shape.stated_length(item));
      Row previous(shape.sources + kLanes);
      previous[0] = 1;
      for (int64_t row = item * shape.targets; row < (item + 1) * shape.targets; ++row) {
        const Real* p = p_rows[row];
        alpha_rows.write(row, length, [&](Real* alpha) {
          Rightward passing;
          for_each_vector(length, [&](int j, int count) {
            const Vector stop = probabilities(p, j, length - preserve_mass);
            const Vector values = stop * reach(passing, stop, Vector::loadu(&previous[j]));
            values.store(&previous[j]);
            values.store(alpha + j, count);
          });
        });
      }
    }
  });
}

void differentiate_alignment(Context&, const Shape& shape, bool preserve_mass, const void* all_p, const void* all_alpha,
                             const void* all_gradient, void* all_d_p) {
  share_out(shape, shape.items, int64_t(shape.targets) * shape.sources, [&](int64_t begin, int64_t end) {
    Rows p_rows(shape, all_p), alpha_rows(shape, all_alpha), gradient_rows(shape, all_gradient);
    Rows d_p_rows(shape, all_d_p);
    Row q(shape.sources + kLanes), start(shape.sources);
    start[0] = 1;
    for (int64_t item = begin; item < end; ++item) {
      const int length = int(shape.stated_length(item)), uses_p = greater(length - preserve_mass, 0);
      Row d_q(shape.sources + kLanes);
      for (int64_t first = item * shape.targets, row = first + shape.targets - 1; row >= first; --row) {
        const Real *p = p_rows[row], *gradient = gradient_rows[row];
        const Real* previous = row == first ? start.data() : alpha_rows[row - 1];
        Rightward passing;
        for_each_vector(length, [&](int j, int count) {
          reach(passing, probabilities(p, j, uses_p), Vector::loadu(previous + j, count)).store(&q[j]);
        });
        d_p_rows.write(row, uses_p, [&](Real* d_p) {
          Leftward d_reach;
          for_each_vector_leftward(length, [&](int j, int count) {
            const Vector stop = probabilities(p, j, uses_p),
                         total = Vector::loadu(gradient + j, count) + Vector::loadu(&d_q[j]);
            const Scanned scanned = d_reach(Vector(1) - stop, stop * total);
            scanned.after.store(&d_q[j]);
            (Vector::loadu(&q[j]) * (total - scanned.before)).store(d_p + j, count);
          });
        });
      }
    }
  });
}

void attend_with_lookback(Context& context, const Shape& shape, Attention attention) {
  attend_in_chunks(context, shape, 0, attention);
}

void attend_in_chunks(Context&, const Shape& shape, int chunk_size, Attention attention) {
  (attention.gradient ? attend<true> : attend<false>)(shape, chunk_size, attention);
}

}  // namespace seqtrain::monotonic
