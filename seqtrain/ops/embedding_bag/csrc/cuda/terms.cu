// Lists the terms of kernels.h, with a thread for each lookup. They come in order of bag. For the order of rows,
// (row, position) is sorted, and each term is then fetched by its position and has its segment and source exchanged.
#include <cassert>

#include "../kernels.h"
#include "cuda/numbers.cuh"
#include "second_stream.cuh"
#include "sort.h"

namespace seqtrain::embedding_bag {
namespace {

constexpr unsigned kThreads = 256;

Grid thread_each(int64_t items) { return {ceil_div(items, kThreads), kThreads}; }

__device__ __forceinline__ int own_item() { return blockIdx.x * kThreads + threadIdx.x; }

// `bags` for a lookup that is ignored. Lanes have consecutive positions, and the whole warp calls this. Together they
// find the first lane's bag, 32 ways at a time, and then each goes on from there in growing steps.
__device__ __forceinline__ int bag_of(const Lookups& lookups, int position) {
  if (lookups.bag_size > 0) return position / lookups.bag_size;
  const int lane = threadIdx.x % kWarp;
  int low = 0;
  for (int high = lookups.bags; low < high;) {
    const int step = ceil_div(high - low, kWarp), reach = (lane + 1) * step;
    const bool passed = reach <= high - low && lookups.start(low + reach) <= position - lane;
    low += step * __popc(__ballot_sync(kAllLanes, passed));
    high = low + lesser(high - low, step - 1);
  }
  int step = 1;
  for (; step <= lookups.bags - low && lookups.start(low + step) <= position; step *= 2) low += step;
  const int high = low + lesser(lookups.bags - low, step - 1);
  return first_where(low, high, [&](int bag) { return lookups.start(bag + 1) > position; });
}

__global__ void __launch_bounds__(kThreads) count_padding_kernel(Lookups lookups, int* padding) {
  await_previous_kernel();
  const int position = own_item(), bag = bag_of(lookups, position);
  if (position >= lookups.count || lookups.indices[position] != lookups.padding_row) return;
  if (bag < lookups.bags) atomicAdd(padding + bag, 1);
}

// `padding` counts each bag's, or is null. Given `keys`, `terms.occupied` is for `flags` rows, and starts out false.
__global__ void __launch_bounds__(kThreads)
    list_kernel(Lookups lookups, const int* padding, Terms terms, Keys keys, int flags, bool by_row) {
  await_previous_kernel();
  const int i = own_item();
  if (i == 0) *terms.merge_count = 0;
  if (i < lookups.offset_count) {
    assert(lookups.has_valid_start(i) && "offsets must start at 0 and rise to at most the length of input");
  }
  if (i < flags) terms.occupied[i] = !by_row && lookups.start(i) < lookups.start(i + 1);
  if (i / kWarp * kWarp >= lookups.count) return;
  Term term{bag_of(lookups, i), kNone, i, 0};
  if (i >= lookups.count) return;

  Real share = 0;
  if (term.segment < lookups.bags) {
    const int bag = term.segment;
    const int64_t row = lookups.indices[i];
    assert(0 <= row && row < lookups.rows && "input must hold indices of rows of weight");
    if (row != lookups.padding_row) {
      share = 1;
      if (lookups.mean) share /= int(lookups.start(bag + 1) - lookups.start(bag)) - (padding ? padding[bag] : 0);
      term.source = int(row);
      term.coefficient = lookups.weights ? share * Real(static_cast<const Scalar*>(lookups.weights)[i]) : share;
    }
  }
  terms.data[i] = term;
  if (terms.shares) terms.shares[i] = share;
  if (by_row) {
    keys.rows[i] = term.source == kNone ? lookups.rows : term.source;
    keys.positions[i] = i;
  }
}

// `ranks` is null unless only the rows with terms are segments.
__global__ void __launch_bounds__(kThreads)
    regroup_kernel(const Term* by_bag, Keys sorted, const int* ranks, bool by_frequency, Terms terms) {
  await_previous_kernel();
  const int i = own_item();
  if (i >= terms.count) return;
  const Term listed = by_bag[sorted.positions[i]];
  Term term{terms.segments, kNone, listed.position, listed.coefficient};
  if (listed.source != kNone) {
    const unsigned row = listed.source;
    term.segment = ranks ? ranks[i] - 1 : listed.source;
    term.source = listed.segment;
    if (by_frequency) {
      term.coefficient /= first_where(i, terms.count, [&](int j) { return sorted.rows[j] > row; }) -
                          first_where(0, i, [&](int j) { return sorted.rows[j] == row; });
    }
    if (i == 0 || sorted.rows[i - 1] != row) {
      if (ranks) {
        terms.ids[term.segment] = row;
      } else {
        terms.occupied[row] = true;
      }
    }
  }
  terms.data[i] = term;
}

template <typename T>
T* or_scratch(Context& context, T* given, int64_t count) {
  return given ? given : context.scratch<T>(count);
}

// Terms in order of bag, with `flags` of `occupied`. That and `shares` go where `room` says, if it does.
Terms list_terms(Context& context, const Lookups& lookups, Keys keys, int flags, bool by_row, const Terms& room = {}) {
  int* padding = nullptr;
  if (lookups.mean && lookups.padding_row != kNone && lookups.bags > 0) {
    padding = context.scratch<int>(lookups.bags);
    check(cudaMemsetAsync(padding, 0, lookups.bags * sizeof(int), stream_of(context)));
    launch(context, count_padding_kernel, thread_each(lookups.count), lookups, padding);
  }
  Terms terms{context.scratch<Term>(lookups.count), lookups.count, lookups.bags};
  if (lookups.mean && lookups.weights) terms.shares = or_scratch(context, room.shares, lookups.count);
  if (flags > 0) terms.occupied = or_scratch(context, room.occupied, flags);
  terms.merge_count = context.scratch<int>(1);
  const int items = greater(greater(lookups.count, lookups.offset_count), greater(flags, 1));
  launch(context, list_kernel, thread_each(items), lookups, padding, terms, keys, flags, by_row);
  return terms;
}

Terms regroup(Context& context, const Lookups& lookups, bool by_frequency, int64_t* ids, const Terms& room) {
  const Keys keys{context.scratch<unsigned>(lookups.count), context.scratch<int>(lookups.count)};
  Terms terms = list_terms(context, lookups, keys, ids ? 0 : lookups.rows, true, room);
  const Keys sorted = sort_by_row(context, keys, lookups.count, lookups.rows);
  const Ranks ranks = ids ? rank_rows(context, sorted, lookups.count, lookups.rows) : Ranks{nullptr, lookups.rows};
  const Term* by_bag = terms.data;
  terms.data = or_scratch(context, room.data, lookups.count);
  terms.segments = ranks.distinct;
  terms.ids = ids;
  launch(context, regroup_kernel, thread_each(lookups.count), by_bag, sorted, ranks.data, by_frequency, terms);
  return terms;
}

}  // namespace

Terms terms_by_bag(Context& context, const Lookups& lookups) {
  return list_terms(context, lookups, {}, lookups.bags, false);
}

Terms terms_by_row(Context& context, const Lookups& lookups, bool by_frequency, int64_t* ids) {
  return regroup(context, lookups, by_frequency, ids, {});
}

void list_by_row_ahead(Context& context, const Lookups& lookups, bool by_frequency, const Terms& room,
                       const std::function<void()>& meanwhile) {
  side_by_side(context, [&] { regroup(context, lookups, by_frequency, nullptr, room); }, meanwhile);
}

}  // namespace seqtrain::embedding_bag
