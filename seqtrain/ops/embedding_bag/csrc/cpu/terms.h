// Lists the terms of kernels.h, as part of kernels.cpp. Threads share out the bags, and then equal parts of each pass
// of a stable radix sort by row, whose cost does not depend on the table's size.
#pragma once

#include <algorithm>
#include <bit>

#include "../kernels.h"
#include "cpu/rows.h"

namespace seqtrain::embedding_bag {
namespace {

// More buckets than this would not each keep a line in the cache.
constexpr int kMostDigitBits = 11;

int start_of(const Terms& terms, int segment) {
  return first_where(0, terms.count, [&](int index) { return terms.data[index].segment >= segment; });
}

void check_offsets(const Lookups& lookups) {
  for (int bag = 0; bag < lookups.offset_count; ++bag) {
    TORCH_CHECK_VALUE(lookups.has_valid_start(bag), "offsets[", bag, "] is ", lookups.start(bag),
                      ", but offsets must start at 0 and rise to at most ", lookups.count, ", the length of input");
  }
}

// Takes copies, which the compiler need not read again after each store.
template <bool kByRow>
void list_bag(const Lookups lookups, int bag, const Terms terms) {
  const int begin = lookups.start(bag), end = lookups.start(bag + 1);
  int size = 0;
  for (int position = begin; position < end; ++position) {
    const int64_t row = lookups.indices[position];
    TORCH_CHECK_INDEX(0 <= row && row < lookups.rows, "input holds ", row, " at position ", position,
                      ", but weight has ", lookups.rows, " rows");
    size += row != lookups.padding_row;
  }
  const Real share = lookups.mean ? Real(1) / greater(size, 1) : 1;
  const auto* weights = static_cast<const Scalar*>(lookups.weights);
  for (int position = begin; position < end; ++position) {
    const int row = lookups.indices[position];
    const Real coefficient = weights ? share * Real(weights[position]) : share;
    terms.data[position] = row == lookups.padding_row
                               ? Term{kByRow ? terms.segments : bag, kNone, position, 0}
                               : Term{kByRow ? row : bag, kByRow ? bag : row, position, coefficient};
  }
  if (terms.shares) std::fill(terms.shares + begin, terms.shares + end, share);
}

// In order of position.
template <bool kByRow>
Terms list_terms(Context& context, const Lookups& lookups) {
  check_offsets(lookups);
  Terms terms{context.scratch<Term>(lookups.count), lookups.count, kByRow ? lookups.rows : lookups.bags};
  if (lookups.mean && lookups.weights) terms.shares = context.scratch<Real>(lookups.count);
  at::parallel_for(0, lookups.bags, rows_per_thread(lookups.count / greater(lookups.bags, 1)), [&](int begin, int end) {
    for (int bag = begin; bag < end; ++bag) list_bag<kByRow>(lookups, bag, terms);
  });
  for (int position = lookups.start(lookups.bags); position < lookups.count; ++position) {
    terms.data[position] = {terms.segments, kNone, position, 0};
  }
  return terms;
}

void sort_by_segment(Context& context, Terms& terms) {
  const int bits = std::bit_width(unsigned(terms.segments) | 1);
  const int digit_bits = ceil_div(bits, ceil_div(bits, kMostDigitBits)), digits = 1 << digit_bits;
  const int64_t parts = clamped<int64_t>(terms.count / kThreadGrain, 1, at::get_num_threads());
  Term* sorted = context.scratch<Term>(terms.count);
  for (int shift = 0; shift < bits; shift += digit_bits) {
    std::vector<int> places(parts * digits);
    // Calls visit(term, its part's entry of `places` for its digit).
    const auto for_each_term = [&](auto visit) {
      at::parallel_for(0, parts, 1, [&](int64_t first, int64_t last) {
        for (int64_t part = first; part < last; ++part) {
          const Term *term = terms.data + terms.count * part / parts,
                     *end = terms.data + terms.count * (part + 1) / parts;
          int* own = places.data() + part * digits;
          for (const int low = shift, mask = digits - 1; term < end; ++term)
            visit(*term, own[term->segment >> low & mask]);
        }
      });
    };
    for_each_term([](const Term&, int& count) { ++count; });
    for (int digit = 0, next = 0; digit < digits; ++digit) {
      for (int part = 0; part < parts; ++part) next += std::exchange(places[part * digits + digit], next);
    }
    for_each_term([sorted](const Term& term, int& place) { sorted[place++] = term; });
    std::swap(terms.data, sorted);
  }
}

void divide_by_frequency(const Terms& terms) {
  for (int begin = 0, end = 0; begin < terms.count; begin = end) {
    while (end < terms.count && terms.data[end].segment == terms.data[begin].segment) ++end;
    for (int index = begin; index < end; ++index) terms.data[index].coefficient /= end - begin;
  }
}

void drop_empty_segments(Terms& terms, int64_t* ids) {
  const int used = start_of(terms, terms.segments);
  int found = 0;
  for (int index = 0; index < terms.count; ++index) {
    int& segment = terms.data[index].segment;
    if (index < used && (found == 0 || ids[found - 1] != segment)) ids[found++] = segment;
    segment = index < used ? found - 1 : found;
  }
  terms.segments = found;
  terms.ids = ids;
}

}  // namespace

Terms terms_by_bag(Context& context, const Lookups& lookups) { return list_terms<false>(context, lookups); }

Terms terms_by_row(Context& context, const Lookups& lookups, bool by_frequency, int64_t* ids) {
  Terms terms = list_terms<true>(context, lookups);
  sort_by_segment(context, terms);
  if (by_frequency) divide_by_frequency(terms);
  if (ids) drop_empty_segments(terms, ids);
  return terms;
}

}  // namespace seqtrain::embedding_bag
