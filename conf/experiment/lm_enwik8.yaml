# @package _global_
# The Sparse Transformer's size and pattern, on the first 100 MB of Wikipedia. Timed, but not trained to convergence.
defaults:
  - lm
  - override /model: lm_medium

compile: true

data:
  train: data/enwik8
  raw: true
  val_share: 0.05
  test_share: 0.05
  batch_tokens: 49152

model:
  dropout: 0.0
  token_dropout: 0.02

optim:
  lr: 6.0e-4

trainer:
  max_steps: 20000
  val_check_interval: 5000
