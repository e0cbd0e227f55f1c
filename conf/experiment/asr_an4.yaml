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
  pad_seconds: 0.32
  speeds: [0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.15]
  cache_seconds: 2400

tokenizer:
  kind: char

model:
  spec_augment:
    freq_width: 20
    time_masks_per_frame: 0.02
    time_width: 12
  # On so little speech, an encoder that sees far emits labels by position, not where they are said.
  encoder:
    dim: 256
    layers: 3
    feed_forward_dim: 1024
    subsampling_channels: 64
    dropout: 0.2
    attention_window: 4
    conv_kernel: 7
    bias: false
  predictor:
    kind: lstm
    dim: 64
    dropout: 0.3
  joint:
    dim: 256
    dropout: 0.1
  ctc_weight: 0.5

optim:
  lr: 2.0e-3
  weight_decay: 0.2

trainer:
  max_steps: 3000
  val_check_interval: 500

checkpoints:
  every_n_steps: 1500
  keep_best: 1
