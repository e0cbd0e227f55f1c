// The embedding bag's maths, and what cpu/ and cuda/ each implement for the binding.
//
// Lookup p takes row r[p] into bag b[p], with the coefficient c[p] = weights[p] * share[p]. The share is 1 in a sum,
// and 1 / (the bag's size without its padding) in a mean.
//   result[b]  = sum over the lookups of bag b of c[p] * table[r[p]]
//   d_table[r] = sum over the lookups of row r of c[p] * gradient[b[p]]
//   d_weights[p] = share[p] * dot(table[r[p]], gradient[b[p]])
// The first two are one computation: a list of terms, grouped into segments, each of which sums rows of a source. The
// third can ride on either, since a term's source row meets the row that its segment has in the other array.
// A maximum notes which lookup won each column, and its gradient goes to that lookup alone.
#pragma once

#include <functional>

#include "portable.h"

namespace seqtrain::embedding_bag {

// Lookups, bags and rows are counted in ints, with room to run a little past the end. Addresses take 64 bits.
constexpr int64_t kLargestCount = 2'000'000'000;
// So that a row's size in bytes takes 32 bits.
constexpr int64_t kLargestDim = 200'000'000;
constexpr int kNone = -1;

struct Lookups {
  Indices indices;
  Indices offsets;      // null data for bags of `bag_size`
  const void* weights;  // null for none
  int count, bags, bag_size, offset_count, rows;
  int padding_row;  // or kNone
  bool mean;

  // For bags from 0 to `bags`. Lookups from start(bags) on are ignored.
  SEQTRAIN_INLINE int64_t start(int bag) const {
    return !offsets.data ? int64_t(bag) * bag_size : bag < offset_count ? offsets[bag] : count;
  }

  SEQTRAIN_INLINE bool has_valid_start(int bag) const {
    return bag == 0 ? start(0) == 0 : start(bag - 1) <= start(bag) && start(bag) <= count;
  }
};

// One lookup's part in a segment's total. Padding has no source. A term that belongs to no segment has no source
// either, and its `segment` is the number of segments.
struct alignas(sizeof(Real) == 4 ? 16 : 8) Term {
  int segment, source;
  int position;  // of the lookup
  Real coefficient;
};

// One term for each lookup, ordered by segment and then by position.
struct Terms {
  Term* data;
  int count, segments;
  Real* shares = nullptr;  // by position; null unless the mean is weighted
  int64_t* ids = nullptr;  // each segment's row of the table; null if the two have the same number
  // Only for CUDA:
  bool* occupied = nullptr;    // whether each segment has terms; null if all have
  int* merge_count = nullptr;  // zero, for `reduce` to count in; if null it makes its own

  SEQTRAIN_INLINE int64_t id(int segment) const { return ids ? ids[segment] : segment; }
};

// Segments are bags, and sources are rows of the table. Both functions check the indices and offsets.
Terms terms_by_bag(Context& context, const Lookups& lookups);

// Segments are rows of the table, and sources are bags. `by_frequency` divides each row's coefficients by their number.
// Given room for `ids`, only rows with terms become segments, and the host waits to learn how many those are.
Terms terms_by_row(Context& context, const Lookups& lookups, bool by_frequency, int64_t* ids);

// Only for CUDA: `terms_by_row` without ids, into the arrays that `room` names, so that they can outlive the call.
// Sorting waits on latency, so it runs on a second stream, beside whatever `meanwhile` launches.
void list_by_row_ahead(Context& context, const Lookups& lookups, bool by_frequency, const Terms& room,
                       const std::function<void()>& meanwhile);

enum class Combine {
  sum,
  max,         // writes `winners`
  sum_of_won,  // takes from a source only the columns in which `winners` names the term's position
};

// All arrays are contiguous and 16-byte aligned, and their rows have `dim` > 0 elements.
struct Reduction {
  Terms terms;
  Combine combine;
  int dim, source_rows;
  const void* sources;
  void* totals;  // a row for each segment, zero for an empty one; null to compute d_weights alone
  int* winners;  // (bags, dim) positions, kNone for an empty bag
  // Both or neither, and only in a sum:
  const void* partners = nullptr;  // the array whose row id(segment) meets the segment's sources
  void* d_weights = nullptr;
};

void reduce(Context& context, const Reduction& reduction);

// Strictly, so that the first of equals wins. NaN beats every number.
SEQTRAIN_INLINE bool beats(Real value, Real best) { return !(value <= best) & (best == best); }

}  // namespace seqtrain::embedding_bag
