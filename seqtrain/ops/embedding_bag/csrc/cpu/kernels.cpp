// The maths of kernels.h. Threads take runs of whole segments that cost about the same, and write their rows in order,
// so that each fresh page is filled while it is in the cache. No total depends on the number of threads.
#include "../kernels.h"

#include "cpu/rows.h"
#include "terms.h"

namespace seqtrain::embedding_bag {
namespace {

// A task covers about this much of the totals and sources together: a few huge pages.
constexpr int64_t kTaskBytes = 8 << 20;
// Sources are scattered, so each is asked for while about this much of the earlier ones is still to be read.
constexpr int kPrefetchBytes = 4096, kFurthestPrefetch = 32, kCacheLine = 64;
// Longer sums are made of blocks, or their rounding error would grow with their length.
constexpr int kBlockTerms = 1024;

SEQTRAIN_INLINE void add_scaled(Real* total, const Real* row, Real coefficient, int dim) {
  for_each_vector(dim, [&](int j, int count) {
    at::vec::fmadd(Vector(coefficient), Vector::loadu(row + j, count), Vector::loadu(total + j)).store(total + j);
  });
}

SEQTRAIN_INLINE Real dot(const Real* a, const Real* b, int dim) {
  Vector sums(0);
  for_each_vector(dim, [&](int j, int count) {
    sums = at::vec::fmadd(load_padded(a + j, count, 0), load_padded(b + j, count, 0), sums);
  });
  return fold_lanes(sums, std::plus<Real>());
}

// One thread's walk through consecutive segments.
template <Combine kCombine>
class Reducer {
 public:
  explicit Reducer(const Reduction& job)
      : job_(job),
        dim_(job.dim),
        prefetched_bytes_(lesser<int64_t>(dim_ * sizeof(Scalar), kPrefetchBytes)),
        lead_(lesser(kPrefetchBytes / prefetched_bytes_, kFurthestPrefetch)),
        source_(dim_),
        partner_(dim_),
        total_(round_up(dim_, Vector::size())),
        earlier_blocks_(total_.size()) {}

  void run(int first_segment, int last_segment) {
    const Terms& terms = job_.terms;
    for (int segment = first_segment, end = start_of(terms, segment); segment < last_segment; ++segment) {
      const int begin = end;
      while (end < terms.count && terms.data[end].segment == segment) ++end;
      if constexpr (kCombine == Combine::max) std::fill_n(winners(segment), dim_, kNone);
      if (begin < end) reduce_segment(segment, begin, end);
      if (!job_.totals) continue;
      Scalar* destination = static_cast<Scalar*>(job_.totals) + int64_t(segment) * dim_;
      if (begin < end) {
        at::vec::convert(total_.data(), destination, dim_);
      } else {
        std::memset(destination, 0, dim_ * sizeof(Scalar));
      }
    }
  }

 private:
  const Scalar* row(const void* array, int64_t index) const { return static_cast<const Scalar*>(array) + index * dim_; }
  int* winners(int bag) const { return job_.winners + int64_t(bag) * dim_; }

  SEQTRAIN_INLINE void prefetch(const Scalar* row) const {
    const char* bytes = reinterpret_cast<const char*>(row);
    for (int offset = 0; offset < prefetched_bytes_; offset += kCacheLine) __builtin_prefetch(bytes + offset);
  }

  SEQTRAIN_INLINE void prefetch_for(int index) const {
    if (index >= job_.terms.count) return;
    const Term& term = job_.terms.data[index];
    if (term.source == kNone) return;
    prefetch(row(job_.sources, term.source));
    if (!job_.partners) return;
    if (term.segment != job_.terms.data[index - 1].segment) prefetch(row(job_.partners, job_.terms.id(term.segment)));
    __builtin_prefetch(static_cast<Scalar*>(job_.d_weights) + term.position, 1);
  }

  SEQTRAIN_INLINE void reduce_segment(int segment, int begin, int end) {
    const Real* partner = job_.partners ? partner_.read(row(job_.partners, job_.terms.id(segment))) : nullptr;
    if (kCombine == Combine::max || end - begin <= kBlockTerms) return reduce_block(begin, end, partner);
    std::ranges::fill(earlier_blocks_, 0);
    for (; begin < end; begin += kBlockTerms) {
      reduce_block(begin, lesser(begin + kBlockTerms, end), partner);
      add_scaled(earlier_blocks_.data(), total_.data(), 1, dim_);
    }
    total_.swap(earlier_blocks_);
  }

  SEQTRAIN_INLINE void reduce_block(int begin, int end, const Real* partner) {
    std::ranges::fill(total_, 0);
    for (int index = begin; index < end; ++index) {
      prefetch_for(index + lead_);
      const Term term = job_.terms.data[index];
      if (term.source == kNone) {
        if (partner) store_d_weight(term, 0);
        continue;
      }
      const Real* values = source_.read(row(job_.sources, term.source));
      if (job_.totals) take(term, values);
      if (partner) store_d_weight(term, dot(values, partner, dim_));
    }
  }

  SEQTRAIN_INLINE void take(const Term& term, const Real* __restrict values) {
    Real* __restrict total = total_.data();
    const int dim = dim_;
    if constexpr (kCombine == Combine::sum) {
      add_scaled(total, values, term.coefficient, dim);
    } else if constexpr (kCombine == Combine::max) {
      int* __restrict winner = winners(term.segment);
      for (int j = 0; j < dim; ++j) {
        const bool wins = (winner[j] == kNone) | beats(values[j], total[j]);
        total[j] = wins ? values[j] : total[j];
        winner[j] = wins ? term.position : winner[j];
      }
    } else {
      const int* __restrict winner = winners(term.source);
      for (int j = 0; j < dim; ++j) total[j] += winner[j] == term.position ? values[j] : 0;
    }
  }

  void store_d_weight(const Term& term, Real product) const {
    const Real* shares = job_.terms.shares;
    static_cast<Scalar*>(job_.d_weights)[term.position] = shares ? product * shares[term.position] : product;
  }

  const Reduction job_;
  const int dim_, prefetched_bytes_, lead_;
  RowBuffer source_, partner_;
  std::vector<Real> total_, earlier_blocks_;  // in whole vectors
};

template <Combine kCombine>
void reduce_in_tasks(const Reduction& job) {
  const Terms& terms = job.terms;
  // Each term reads a row, and each segment writes one.
  const int64_t rows = int64_t(terms.count) + terms.segments, elements = rows * round_up(job.dim, Vector::size());
  const int64_t to_share = lesser<int64_t>(4 * at::get_num_threads(), ceil_div(elements, kThreadGrain));
  const int64_t tasks = greater<int64_t>(to_share, ceil_div(elements * sizeof(Scalar), kTaskBytes));
  const auto first_segment = [&, task_rows = ceil_div(rows, tasks)](int64_t task) {
    return first_where(0, terms.segments,
                       [&](int segment) { return int64_t(segment) + start_of(terms, segment) >= task * task_rows; });
  };
  take_in_turn(tasks, elements,
               [&](int64_t task) { Reducer<kCombine>(job).run(first_segment(task), first_segment(task + 1)); });
}

}  // namespace

void reduce(Context&, const Reduction& job) {
  if (job.combine == Combine::sum) reduce_in_tasks<Combine::sum>(job);
  if (job.combine == Combine::max) reduce_in_tasks<Combine::max>(job);
  if (job.combine == Combine::sum_of_won) reduce_in_tasks<Combine::sum_of_won>(job);
  if (!job.d_weights) return;
  for (int index = start_of(job.terms, job.terms.segments); index < job.terms.count; ++index) {
    static_cast<Scalar*>(job.d_weights)[job.terms.data[index].position] = 0;
  }
}

}  // namespace seqtrain::embedding_bag
