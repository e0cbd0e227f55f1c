// The maths of kernels.h. Threads take runs of whole segments that cost about the same, and write their rows in order,
// so that each fresh page is filled while it is in the cache. No total depends on the number of threads.
#include "../kernels.h"

#include "cpu/vectors.h"
#include "terms.h"

namespace seqtrain::embedding_bag {
namespace {

// A task covers about this much of the totals and sources together: a few huge pages.
constexpr int64_t kTaskBytes = 8 << 20;
// A sum walks a block of terms once for each tile of columns, which it holds in registers. Adding up blocks also keeps
// a long sum's rounding error small.
constexpr int kBlockTerms = 256, kTileVectors = 8;
// Sources are scattered, so each is asked for this many terms early.
constexpr int kPrefetchTerms = 32;
constexpr int kRowsPerTermToClear = 8;

// One thread's walk through consecutive segments.
template <Combine kCombine, bool kDots>
class Reducer {
 public:
  explicit Reducer(const Reduction& job) : job_(job), dim_(job.dim), total_(round_up(dim_, kLanes)), values_(total_) {}

  void run(int first_segment, int last_segment) {
    const Terms& terms = job_.terms;
    const int first = start_of(terms, first_segment), last = start_of(terms, last_segment);
    // Most rows of a table's gradient may be empty. One long fill is then faster than many between the others.
    const bool clears_all = last - first < (last_segment - first_segment) / kRowsPerTermToClear;
    if (clears_all) clear(first_segment, last_segment);
    int done = first_segment;
    for (int begin = first, end = first; begin < last; begin = end) {
      const int segment = terms.data[begin].segment;
      while (end < last && terms.data[end].segment == segment) ++end;
      if (!clears_all) clear(done, segment);
      if constexpr (kCombine == Combine::sum) {
        sum(segment, begin, end, total_of(segment));
      } else {
        if constexpr (kCombine == Combine::max) std::fill_n(winners(segment), dim_, kNone);
        select(begin, end, total_of(segment));
      }
      done = segment + 1;
    }
    if (!clears_all) clear(done, last_segment);
  }

 private:
  struct Block {
    int begin, end;
    bool is_first;
    const Scalar* partner;
    Scalar* destination;  // null unless this is the segment's last block
  };

  const Scalar* row(const void* array, int64_t index) const { return static_cast<const Scalar*>(array) + index * dim_; }
  int* winners(int bag) const { return job_.winners + int64_t(bag) * dim_; }

  Scalar* total_of(int segment) const {
    return job_.totals ? static_cast<Scalar*>(job_.totals) + int64_t(segment) * dim_ : nullptr;
  }

  // As for segments that have no terms.
  void clear(int first_segment, int last_segment) const {
    const int64_t elements = int64_t(last_segment - first_segment) * dim_;
    if (elements == 0) return;
    if constexpr (kCombine == Combine::max) std::fill_n(winners(first_segment), elements, kNone);
    if (job_.totals) std::memset(total_of(first_segment), 0, elements * sizeof(Scalar));
  }

  SEQTRAIN_INLINE void prefetch_after(int index, int column, int count) const {
    const Term& term = job_.terms.data[lesser(index + kPrefetchTerms, job_.terms.count - 1)];
    if (term.source == kNone) return;
    prefetch(row(job_.sources, term.source) + column, count);
    if constexpr (kDots) {
      prefetch(row(job_.partners, job_.terms.id(term.segment)) + column, count);
      __builtin_prefetch(static_cast<Scalar*>(job_.d_weights) + term.position, 1);
    }
  }

  SEQTRAIN_INLINE void sum(int segment, int begin, int end, Scalar* destination) {
    const Scalar* partner = kDots ? row(job_.partners, job_.terms.id(segment)) : nullptr;
    for (int first = begin; first < end; first += kBlockTerms) {
      const int last = lesser(first + kBlockTerms, end);
      const Block block{first, last, first == begin, partner, last == end ? destination : nullptr};
      for (int column = 0; column < dim_; column += kTileVectors * kLanes) sum_tile<kTileVectors>(block, column);
      if constexpr (kDots) store_d_weights(block);
    }
  }

  template <int kVectors>
  SEQTRAIN_INLINE void sum_tile(const Block& block, int column) {
    if constexpr (kVectors > 1) {
      if (dim_ - column <= (kVectors - 1) * kLanes) return sum_tile<kVectors - 1>(block, column);
    }
    const int last_count = lesser(dim_ - column - (kVectors - 1) * kLanes, kLanes);
    const auto count = [&](int v) { return v < kVectors - 1 ? kLanes : last_count; };
    Vector totals[kVectors], partner[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      totals[v] = Vector(0);
      if constexpr (kDots) partner[v] = load_reals(block.partner + column + v * kLanes, count(v));
    }
    for (int index = block.begin; index < block.end; ++index) {
      prefetch_after(index, column, kVectors * kLanes);
      const Term& term = job_.terms.data[index];
      if (term.source == kNone) continue;
      const Scalar* source = row(job_.sources, term.source) + column;
      const Vector coefficient(term.coefficient);
      Vector dot = kDots && column > 0 ? dots_[index - block.begin] : Vector(0);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Vector values = load_reals(source + v * kLanes, count(v));
        totals[v] = at::vec::fmadd(coefficient, values, totals[v]);
        if constexpr (kDots) dot = at::vec::fmadd(values, partner[v], dot);
      }
      if constexpr (kDots) dots_[index - block.begin] = dot;
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      Real* earlier = total_.data() + column + v * kLanes;
      const Vector total = block.is_first ? totals[v] : totals[v] + Vector::loadu(earlier);
      block.destination ? store_reals(block.destination + column + v * kLanes, total, count(v)) : total.store(earlier);
    }
  }

  SEQTRAIN_INLINE void store_d_weights(const Block& block) const {
    const Real* shares = job_.terms.shares;
    for (int index = block.begin; index < block.end; ++index) {
      const Term& term = job_.terms.data[index];
      const Real dot = term.source == kNone ? 0 : fold_lanes(dots_[index - block.begin], std::plus<Real>());
      static_cast<Scalar*>(job_.d_weights)[term.position] = shares ? dot * shares[term.position] : dot;
    }
  }

  // A maximum or its gradient. The compiler vectorises the loops over columns.
  void select(int begin, int end, Scalar* destination) {
    std::ranges::fill(total_, 0);
    for (int index = begin; index < end; ++index) {
      prefetch_after(index, 0, lesser(dim_, kTileVectors * kLanes));
      const Term term = job_.terms.data[index];
      if (term.source == kNone) continue;
      const Scalar* source = row(job_.sources, term.source);
      for_each_vector(dim_, [&](int j, int count) { load_reals(source + j, count).store(&values_[j]); });
      int* winner = winners(kCombine == Combine::max ? term.segment : term.source);
      take_winners(term.position, dim_, values_.data(), total_.data(), winner);
    }
    for_each_vector(dim_, [&](int j, int count) { store_reals(destination + j, Vector::loadu(&total_[j]), count); });
  }

  static void take_winners(int position, int dim, const Real* __restrict values, Real* __restrict total,
                           int* __restrict winner) {
    for (int j = 0; j < dim; ++j) {
      const Real value = values[j], so_far = total[j];
      if constexpr (kCombine == Combine::max) {
        const bool wins = (winner[j] == kNone) | beats(value, so_far);
        total[j] = wins ? value : so_far;
        winner[j] = wins ? position : winner[j];
      } else {
        total[j] = so_far + (winner[j] == position ? value : 0);
      }
    }
  }

  const Reduction job_;
  const int dim_;
  std::vector<Real> total_, values_;  // in whole vectors
  Vector dots_[kDots ? kBlockTerms : 1];
};

template <Combine kCombine, bool kDots = false>
void reduce_in_tasks(const Reduction& job) {
  const Terms& terms = job.terms;
  // Each term reads a row, and each segment writes one.
  const int64_t rows = int64_t(terms.count) + terms.segments, elements = rows * round_up(job.dim, kLanes);
  const int64_t to_share = lesser<int64_t>(4 * at::get_num_threads(), ceil_div(elements, kThreadGrain));
  const int64_t tasks = greater<int64_t>(to_share, ceil_div(elements * sizeof(Scalar), kTaskBytes));
  const auto first_segment = [&, task_rows = ceil_div(rows, tasks)](int64_t task) {
    return first_where(0, terms.segments,
                       [&](int segment) { return int64_t(segment) + start_of(terms, segment) >= task * task_rows; });
  };
  take_in_turn(tasks, elements,
               [&](int64_t task) { Reducer<kCombine, kDots>(job).run(first_segment(task), first_segment(task + 1)); });
}

}  // namespace

void reduce(Context&, const Reduction& job) {
  if (job.combine == Combine::max) return reduce_in_tasks<Combine::max>(job);
  if (job.combine == Combine::sum_of_won) return reduce_in_tasks<Combine::sum_of_won>(job);
  if (!job.d_weights) return reduce_in_tasks<Combine::sum>(job);
  reduce_in_tasks<Combine::sum, true>(job);
  for (int index = start_of(job.terms, job.terms.segments); index < job.terms.count; ++index) {
    static_cast<Scalar*>(job.d_weights)[job.terms.data[index].position] = 0;
  }
}

}  // namespace seqtrain::embedding_bag
