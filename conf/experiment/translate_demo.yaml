# @package _global_
# Generated German sentences about numbers into English, on the CPU.
defaults:
  - translate
  - override /model: translator_tiny
  - override /trainer: cpu

threads: 1  # so small a model gains little from more, and they stall each other on a busy machine

data:
  train: demo:train
  val: demo:val
  test: demo:test
  batch_tokens: 512
  buckets: 6

tokenizer:
  vocab_size: 500

model:
  dropout: 0.0
  latency:
    mean_weight: 0.015

optim:
  lr: 5.0e-3

trainer:
  max_steps: 1000
  val_check_interval: 250

checkpoints:
  keep_best: 1
