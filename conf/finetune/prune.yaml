# @package _global_
# A language model's feed-forward matrices lose blocks while it trains, and are saved block-sparse.
defaults:
  - full

finetune:
  prune:
    density: 0.25  # the share of each matrix's blocks that remains
    block_size: null  # null is the checkpoint's model.feed_forward.block_size; at most dim * density
    end_share: 0.5  # of the run's steps, by which the density is reached; the rest is for recovery
    every_n_steps: 10

optim:
  lr: 1.0e-3
