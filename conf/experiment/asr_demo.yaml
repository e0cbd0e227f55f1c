# @package _global_
# Connected digits in synthetic voices, on the CPU. Each split has voices of its own.
defaults:
  - override /model: conformer_tiny
  - override /trainer: cpu

threads: 1  # so small a model gains little from more, and they stall each other on a busy machine

data:
  train: demo:train
  val: demo:val
  test: demo:test
  batch_seconds: 30
  buckets: 6
  pad_seconds: 0.1
  pad_labels: 1
  workers: 0
  cache_seconds: 1200

tokenizer:
  kind: char

model:
  features:
    sample_rate: 8000
    mel_bins: 40
  spec_augment:
    freq_width: 8
    time_width: 10
  encoder:
    dropout: 0.0
  ctc_weight: 1.0

optim:
  lr: 3.0e-3

trainer:
  max_steps: 1000
  val_check_interval: 250

checkpoints:
  keep_best: 1
