// The embedding bag as Python calls it. Python has checked the shapes and options.
#include "binding.h"

#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>

#include "autograd.h"
#include "kernels.h"

namespace seqtrain::embedding_bag {
namespace {

// As function.py numbers them.
enum Mode : int64_t { kSum, kMean, kMax };

Lookups describe(Call& call, const Tensor& input, const OptionalTensor& offsets, const OptionalTensor& weights,
                 int64_t rows, int64_t dim, int64_t mode, bool include_last_offset, int64_t padding_row) {
  const int64_t bags = offsets ? offsets->numel() - include_last_offset : input.size(0);
  TORCH_CHECK_VALUE(std::max({input.numel(), bags, rows}) <= kLargestCount, "embedding_bag takes at most ",
                    kLargestCount, " indices, bags and rows, got ", input.numel(), ", ", bags, " and ", rows);
  TORCH_CHECK_VALUE(dim <= kLargestDim, "weight may have at most ", kLargestDim, " columns, got ", dim);
  return {.indices = call.indices(input),
          .offsets = offsets ? call.indices(*offsets) : Indices{},
          .weights = weights ? call.dense(*weights) : nullptr,
          .count = int(input.numel()),
          .bags = int(bags),
          .bag_size = offsets ? 0 : int(input.size(1)),
          .offset_count = offsets ? int(offsets->numel()) : 0,
          .rows = int(rows),
          .padding_row = int(padding_row),
          .mean = mode == kMean};
}

template <typename T = void>
T* data_or_null(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

// Autograd forgets that a gradient is coalesced when it moves one into `.grad`, but not when it copies one, and a copy
// costs less than coalescing again. Indices that are not contiguous make it copy.
Tensor coalesced(const Tensor& ids, const Tensor& values, int64_t rows) {
  const Tensor spaced = ids.new_empty({1, ids.size(1), 2}).select(2, 0).copy_(ids);
  return at::_sparse_coo_tensor_with_dims_and_tensors(1, 1, {rows, values.size(1)}, spaced, values,
                                                      values.options().layout(at::kSparse), true);
}

// The terms by row, if the forward pass listed them.
struct ListedAhead {
  Tensor data, shares, occupied;

  // With fewer lookups the host sets the pace.
  static constexpr int kFewestLookups = 1 << 17;

  static ListedAhead room_for(const Lookups& lookups, const Tensor& table) {
    return {table.new_empty({lookups.count, sizeof(Term)}, at::kByte),
            lookups.mean && lookups.weights ? table.new_empty({lookups.count}, kRealType) : Tensor(),
            table.new_empty({lookups.rows}, at::kBool)};
  }

  Terms terms(const Lookups& lookups) const {
    return {data_or_null<Term>(data),   lookups.count, lookups.rows,
            data_or_null<Real>(shares), nullptr,       data_or_null<bool>(occupied)};
  }
};

// Returns (d_table, d_weights). The second is computed if `table` is given, and what is not computed is undefined.
std::tuple<Tensor, Tensor> gradients_from(const ListedAhead& ahead, const Tensor& gradient, const Tensor& input,
                                          const OptionalTensor& offsets, const OptionalTensor& weights,
                                          const OptionalTensor& table, const OptionalTensor& winners,
                                          bool wants_d_table, int64_t rows, int64_t mode, bool include_last_offset,
                                          int64_t padding_row, bool by_frequency, bool sparse) {
  Call call(gradient);
  const int dim = gradient.size(1);
  const Lookups lookups = describe(call, input, offsets, weights, rows, dim, mode, include_last_offset, padding_row);
  Tensor d_weights = table ? new_like(*weights) : Tensor();
  if (table && gradient.numel() == 0) d_weights.zero_();
  const bool has_dots = table && gradient.numel() > 0;
  if (!wants_d_table) {
    if (has_dots) {
      reduce(call, {terms_by_bag(call, lookups), Combine::sum, dim, lookups.rows, call.dense(*table), nullptr, nullptr,
                    call.dense(gradient), d_weights.data_ptr()});
    }
    return {Tensor(), d_weights};
  }

  Tensor ids = sparse ? gradient.new_empty({1, lesser(input.numel(), rows)}, at::kLong) : Tensor();
  // With no room for ids there is no row to list, and a null pointer would ask for them all.
  const Terms terms = ahead.data.defined() ? ahead.terms(lookups)
                      : sparse && ids.numel() == 0
                          ? Terms{}
                          : terms_by_row(call, lookups, by_frequency, data_or_null<int64_t>(ids));
  Tensor d_table = new_shaped(gradient, {terms.segments, dim});
  if (d_table.numel() > 0) {
    const Tensor won = winners ? winners->contiguous() : Tensor();
    reduce(call, {terms, mode == kMax ? Combine::sum_of_won : Combine::sum, dim, lookups.bags, call.dense(gradient),
                  d_table.data_ptr(), data_or_null<int>(won), has_dots ? call.dense(*table) : nullptr,
                  has_dots ? d_weights.data_ptr() : nullptr});
  } else if (has_dots) {
    d_weights.zero_();
  }
  return {sparse ? coalesced(ids.narrow(1, 0, terms.segments), d_table, rows) : d_table, d_weights};
}

template <typename... Arguments>
auto without_listing(std::tuple<Tensor, Tensor> (*)(const ListedAhead&, Arguments...)) {
  return [](Arguments... arguments) { return gradients_from({}, arguments...); };
}

struct BagRule {
  static constexpr auto kName = "embedding_bag";
  using Options = std::tuple<int64_t, int64_t, bool, int64_t, bool, bool>;

  static Tensors backward(const Tensor& gradient, const Tensors& saved, const std::vector<bool>& wanted,
                          auto... options) {
    const OptionalTensor table = wanted.size() > 1 && wanted[1] ? if_defined(saved[3]) : std::nullopt;
    const auto [d_table, d_weights] =
        gradients_from({saved[5], saved[6], saved[7]}, gradient, saved[0], if_defined(saved[1]), if_defined(saved[2]),
                       table, if_defined(saved[4]), wanted[0], options...);
    return {d_table, d_weights};
  }
};

// Returns the result and, for a tracer's backward rule, a maximum's winners.
Tensors pool(const Tensor& input, const Tensor& table, const OptionalTensor& offsets, const OptionalTensor& weights,
             int64_t mode, bool include_last_offset, int64_t padding_row, bool by_frequency, bool sparse) {
  Call call(table);
  const int64_t rows = table.size(0), dim = table.size(1);
  const Lookups lookups = describe(call, input, offsets, weights, rows, dim, mode, include_last_offset, padding_row);
  Tensor result = new_shaped(table, {lookups.bags, dim});
  const Tensor winners = mode == kMax ? table.new_empty(result.sizes(), at::kInt) : Tensor();
  const auto fill = [&] {
    const Terms terms = terms_by_bag(call, lookups);
    if (result.numel() == 0) return;
    reduce(call, {terms, mode == kMax ? Combine::max : Combine::sum, int(dim), lookups.rows, call.dense(table),
                  result.data_ptr(), data_or_null<int>(winners)});
  };
  ListedAhead ahead;
#ifdef SEQTRAIN_CUDA_ARCH
  if (!sparse && lookups.count >= ListedAhead::kFewestLookups && needs_gradient({table})) {
    ahead = ListedAhead::room_for(lookups, table);
    list_by_row_ahead(call, lookups, by_frequency, ahead.terms(lookups), fill);
  }
#endif
  if (!ahead.data.defined()) fill();
  const Tensors leaves = weights ? Tensors{table, *weights} : Tensors{table};
  if (needs_gradient(leaves)) {
    // Unless it is needed the table is not saved, so that max_norm may change it before the backward pass.
    const Tensor saved_table = weights && weights->requires_grad() ? table : Tensor();
    result = differentiable<BagRule>(result, leaves,
                                     {input, offsets.value_or(Tensor()), weights.value_or(Tensor()), saved_table,
                                      winners, ahead.data, ahead.shares, ahead.occupied},
                                     {rows, mode, include_last_offset, padding_row, by_frequency, sparse});
  }
  return mode == kMax ? Tensors{result, winners} : Tensors{result};
}

}  // namespace

SEQTRAIN_LIBRARY(library) {
  library.def("pool", &pool);
  library.def("gradients", without_listing(&gradients_from));
}

}  // namespace seqtrain::embedding_bag
