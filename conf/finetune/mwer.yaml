# @package _global_
# A trained recogniser goes on to minimise the word errors that it expects over its own N-best lists.
defaults:
  - full

finetune:
  task: speech
  mwer:
    n_best: 4  # the width of the beam, all of which is scored
    likelihood_weight: 0.03  # of the usual loss on the reference, beside the expected number of word errors
  # Each hypothesis would draw masks of its own, and be ranked partly by its luck.
  model:
    predictor:
      dropout: 0.0
    joint:
      dropout: 0.0

optim:
  lr: 1.0e-4

trainer:
  max_steps: 500
  val_check_interval: 100
