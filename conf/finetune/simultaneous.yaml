# @package _global_
# An offline translator learns when to write. model.latency.mean_weight sets the price of waiting.
defaults:
  - full

finetune:
  task: translation
  model:
    policy:
      kind: lookback
      k: null
  replace: [policy]

optim:
  lr: 2.0e-3
