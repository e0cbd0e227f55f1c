// What cpu/ and cuda/ each implement for the binding. All arrays are contiguous and 16-byte aligned.
#pragma once

#include "joint.h"
#include "lattice.h"

namespace seqtrain::rnnt {

void score_logits(Context& context, const Batch& batch, const void* logits, bool normalise, Arcs arcs);
void score_joint(Context& context, const Batch& batch, const Joint& joint, Arcs arcs);

// Both check the lengths and labels. `label_frames` is (items, U) and keeps its contents where there is no label.
void sweep(Context& context, const Lattice& lattice, Real* costs);
void find_best_paths(Context& context, const Lattice& lattice, int64_t* label_frames);

void compute_cell_gradients(Context& context, const Lattice& lattice, GradientRules rules, Real* cell_gradients);

// `gradient` may be `logits` itself, which then need not be aligned.
void compute_logit_gradient(Context& context, const Batch& batch, const Upstream& upstream, const void* logits,
                            void* gradient);
void compute_joint_gradients(Context& context, const Batch& batch, const Upstream& upstream, const Joint& joint,
                             Real skip_tolerance, JointGradients gradients);

}  // namespace seqtrain::rnnt
