# @package _global_
# The bytes of the language reference that comes with Python, on the CPU.
defaults:
  - lm
  - override /model: lm_tiny
  - override /trainer: cpu

threads: 1  # so small a model gains little from more, and they stall each other on a busy machine

data:
  train: demo:python
  batch_tokens: 1024

model:
  dropout: 0.0
  ngrams:
    buckets: 8192

optim:
  lr: 5.0e-3

trainer:
  max_steps: 500
  val_check_interval: 250

decoding:
  temperature: 0.7

checkpoints:
  keep_best: 1
