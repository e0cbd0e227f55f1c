// Sweeps the lattice of lattice.h diagonal by diagonal, whose cells are independent and so overlap in the
// processor's pipeline. A thread takes whole sweeps: one direction of one item.
#pragma once

#include "../kernels.h"
#include "cpu/rows.h"

namespace seqtrain::rnnt {
namespace {

void check_values(const Batch& batch) {
  for (int item = 0; item < batch.items; ++item) {
    const int64_t frames = batch.frame_lengths[item / batch.hypotheses], labels = batch.target_lengths[item];
    TORCH_CHECK_VALUE(frames == batch.frames_of(item), "logit_lengths[", item / batch.hypotheses, "] is ", frames,
                      ", outside 0 to ", batch.frames, ", the number of frames");
    TORCH_CHECK_VALUE(labels == batch.labels_of(item), "target_lengths has ", labels, " for item ", item,
                      ", outside 0 to ", batch.positions - 1, ", the width of targets");
    for (int u = 0; u < labels; ++u) {
      TORCH_CHECK_VALUE(batch.label_at(item, u) >= 0, "targets has ", batch.target(item, u), " at position ", u,
                        " of item ", item, ", outside the vocabulary of ", batch.tokens);
      TORCH_CHECK_VALUE(batch.target(item, u) != batch.blank, "targets has the blank, ", batch.blank, ", at position ",
                        u, " of item ", item);
    }
  }
}

// Calls body(part, item's lattice) for `parts` parts of each item.
template <typename Body>
void for_each_item(const Lattice& lattice, int parts, Body body) {
  constexpr int kCellCost = 16;
  take_in_turn(int64_t(lattice.batch.items) * parts, lattice.batch.cells() * kCellCost, [&](int64_t task) {
    const int item = int(task / parts), part = int(task % parts);
    lattice.batch.durations ? body(part, ItemLattice<true>(lattice, item))
                            : body(part, ItemLattice<false>(lattice, item));
  });
}

template <Sweep kSweep, bool kTimed>
void sweep_item(ItemLattice<kTimed> item, double* all_scores) {
  constexpr int kStep = kSweep == Sweep::kAlphas ? 1 : -1;
  if (item.diagonals() == 0) return;
  item.seek(kStep > 0 ? 0 : item.diagonals() - 1);
  Diagonals<double> scores = item.view(all_scores);
  for (int remaining = item.diagonals(); remaining > 0; --remaining, item.advance(kStep), scores.advance(kStep)) {
    for (int u = item.first_position(); u <= item.last_position(); ++u) {
      scores[u] = item.template score<kSweep>(scores, u);
    }
  }
}

}  // namespace

void sweep(Context&, const Lattice& lattice, Real* costs) {
  check_values(lattice.batch);
  for_each_item(lattice, lattice.alphas ? 2 : 1, [&](int part, auto item) {
    if (part == 1) return sweep_item<Sweep::kAlphas>(item, lattice.alphas);
    sweep_item<Sweep::kBetas>(item, lattice.betas);
    costs[item.item] = Real(-item.log_likelihood());
  });
}

void find_best_paths(Context&, const Lattice& lattice, int64_t* label_frames) {
  check_values(lattice.batch);
  for_each_item(lattice, 1, [&](int, auto item) {
    sweep_item<Sweep::kBestSuffixes>(item, lattice.betas);
    item.trace_best_path(label_frames + int64_t(item.item) * (lattice.batch.positions - 1));
  });
}

void compute_cell_gradients(Context&, const Lattice& lattice, GradientRules rules, Real* cell_gradients) {
  const Batch& batch = lattice.batch;
  const int64_t size = CellGradient::size(batch);
  for_each_item(lattice, 1, [&](int, auto item) {
    std::fill_n(cell_gradients + batch.cell(item.item, 0, 0) * size, batch.item_cells() * size, Real(0));
    for (; item.diagonal < item.diagonals(); item.advance(1)) {
      for (int u = item.first_position(); u <= item.last_position(); ++u) {
        item.gradient(u, rules, cell_gradients + batch.cell(item.item, item.diagonal - u, u) * size);
      }
    }
  });
}

}  // namespace seqtrain::rnnt
