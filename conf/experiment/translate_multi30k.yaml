# @package _global_
# Multi30k's 29,000 image captions, German to English, as the raw text files under `corpus`.
defaults:
  - translate

corpus: data/multi30k

data:
  train: ${corpus}/train
  val: ${corpus}/val
  test: ${corpus}/test_2016_flickr
  source: de
  target: en
  batch_tokens: 4096
  repeat: 10

model:
  dropout: 0.3
  consistency_weight: 2.0

optim:
  lr: 3.0e-3
  weight_decay: 0.1

trainer:
  max_steps: 7000
  val_check_interval: 7000

checkpoints:
  every_n_steps: 7000
  keep_best: 1
