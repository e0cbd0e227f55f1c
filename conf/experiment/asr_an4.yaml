# @package _global_
# CMU's AN4, 38 minutes of spelled words and numbers. scripts/prepare_an4.py writes the three manifests.
defaults:
  - override /model: conformer_small

data:
  train: data/an4/train.jsonl
  val: data/an4/dev.jsonl
  test: data/an4/test.jsonl
  batch_seconds: 160
  buckets: 4
  repeat: 100
  cache_seconds: 2400

tokenizer:
  vocab_size: 128

model:
  encoder:
    dim: 128
    layers: 6
    feed_forward_dim: 512
    bias: false
  predictor:
    context: 1

optim:
  lr: 2.0e-3
  weight_decay: 0.1

trainer:
  max_steps: 4000
  val_check_interval: 500

checkpoints:
  every_n_steps: 2000
  keep_best: 1
