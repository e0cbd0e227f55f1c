// The maths of kernels.h. Threads share out items for the alignment, whose rows are serial, and rows for the soft
// attention. Everything is vectorised along the row, the recurrences included.
#include "../kernels.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "vector_scan.h"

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

Vector shift_of(const Vector& peak) { return Vector::blendv(peak, Vector(0), peak == Vector(-kInfinity)); }
Vector inverses_of(const Vector& sum) { return Vector::blendv(Vector(1) / sum, Vector(0), sum == Vector(0)); }

// One row under infinite lookback. Positions past the row's end have no share, and so change nothing.
class Lookback {
 public:
  explicit Lookback(int sources) : share_(sources + kLanes), rest_(sources + kLanes) {}

  // `gradient` and `d_alpha` are null in the forward pass.
  void attend(const Real* alpha, const Real* energy, const Real* gradient, int length, Real* result, Real* d_alpha) {
    RunningMaximum peaks;
    Rightward sums, means;
    for_each_vector(length, [&](int j, int count) {
      const Vector energies = load_padded(energy + j, count, -kInfinity);
      const Scanned peak = peaks(energies);
      const Vector shift = shift_of(peak.after), own = flushed_exp(energies - shift),
                   decay = flushed_exp(peak.before - shift);
      const Scanned sum = sums(decay, own);
      const Vector inverse = inverses_of(sum.after), share = own * inverse, rest = decay * sum.before * inverse;
      share.store(&share_[j]);
      rest.store(&rest_[j]);
      if (gradient) means(rest, share * Vector::loadu(gradient + j, count)).after.store(d_alpha + j, count);
    });
    Leftward later_sums, later_weighted_sums;
    for_each_vector_leftward(length, [&](int j, int count) {
      const Vector share = Vector::loadu(&share_[j]), rest = Vector::loadu(&rest_[j]),
                   stops = Vector::loadu(alpha + j, count);
      const Vector later = later_sums(rest, rest * stops).before;
      if (!gradient) return (share * (later + stops)).store(result + j, count);
      const Vector mean = Vector::loadu(d_alpha + j, count),
                   later_weighted = later_weighted_sums(rest, rest * stops * mean).before;
      energy_gradient(share, stops, Vector::loadu(gradient + j, count), mean, later, later_weighted)
          .store(result + j, count);
    });
  }

 private:
  Row share_, rest_;
};

// One row's windows. Each array has a window's width of neutral values at both ends, so that loads need no bounds.
class Windows {
 public:
  Windows(int sources, int size) : size_(size), stride_(sources + 2 * size + kLanes), values_(kArrays * stride_) {}

  // `gradient` and `d_alpha` are null in the forward pass.
  void attend(const Real* alpha, const Real* energy, const Real* gradient, int length, Real* result, Real* d_alpha) {
    fill(kEnergy, energy, length, -kInfinity);
    if (gradient) fill(kGradient, gradient, length, 0);
    for_each_vector(length, [&](int k, int count) {
      Vector peak(-kInfinity), sum(0), weighted(0);
      for (int back = 0; back < size_; ++back) peak = at::vec::clamp_min(at(kEnergy, k - back), peak);
      const Vector shift = shift_of(peak);
      for (int back = 0; back < size_; ++back) {
        const Vector term = flushed_exp(at(kEnergy, k - back) - shift);
        sum = sum + term;
        if (gradient) weighted = weighted + term * at(kGradient, k - back);
      }
      const Vector inverse = inverses_of(sum);
      shift.store(array(kShift) + k, count);
      (Vector::loadu(alpha + k, count) * inverse).store(array(kWeight) + k, count);
      (weighted * inverse).store(array(kMean) + k, count);
    });
    fill(kShift, nullptr, length, kInfinity);
    fill(kWeight, nullptr, length, 0);
    fill(kMean, nullptr, length, 0);
    for_each_vector(length, [&](int j, int count) {
      Vector total(0);
      for (int ahead = 0; ahead < size_; ++ahead) {
        const Vector term = at(kWeight, j + ahead) * flushed_exp(at(kEnergy, j) - at(kShift, j + ahead));
        total = total + (gradient ? term * (at(kGradient, j) - at(kMean, j + ahead)) : term);
      }
      total.store(result + j, count);
    });
    if (gradient) std::copy_n(array(kMean), length, d_alpha);
  }

 private:
  enum Array { kEnergy, kGradient, kShift, kWeight, kMean, kArrays };

  Real* array(Array which) { return values_.data() + which * stride_ + size_; }
  Vector at(Array which, int position) { return Vector::loadu(array(which) + position); }

  void fill(Array which, const Real* source, int length, Real neutral) {
    std::fill_n(array(which) - size_, size_, neutral);
    if (source) std::copy_n(source, length, array(which));
    std::fill_n(array(which) + length, size_ + kLanes, neutral);
  }

  int size_;
  int64_t stride_;
  Row values_;
};

// Runs a copy of `method`, a Lookback or Windows, in each thread.
template <typename Method>
void attend_rows(const Shape& shape, const Attention& arrays, int64_t row_cost, const Method& method) {
  share_out(shape, shape.rows(), row_cost, [&](int64_t begin, int64_t end) {
    Rows alpha(shape, arrays.alpha), energy(shape, arrays.energy), gradient(shape, arrays.gradient);
    Rows results(shape, arrays.result), d_alphas(shape, arrays.d_alpha);
    Method own = method;
    for (int64_t row = begin; row < end; ++row) {
      const int length = int(shape.stated_length(row / shape.targets));
      results.write(row, length, [&](Real* result) {
        if (!arrays.gradient) return own.attend(alpha[row], energy[row], nullptr, length, result, nullptr);
        d_alphas.write(row, length, [&](Real* d_alpha) {
          own.attend(alpha[row], energy[row], gradient[row], length, result, d_alpha);
        });
      });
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

void attend_with_lookback(Context&, const Shape& shape, Attention attention) {
  attend_rows(shape, attention, shape.sources, Lookback(shape.sources));
}

void attend_in_chunks(Context&, const Shape& shape, int chunk_size, Attention attention) {
  attend_rows(shape, attention, int64_t(shape.sources) * chunk_size, Windows(shape.sources, chunk_size));
}

}  // namespace seqtrain::monotonic
