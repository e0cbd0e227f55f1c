# @package _global_
# An offline recogniser learns to stream. Its convolutions lose the taps that look ahead, and attention goes by chunks.
defaults:
  - full

finetune:
  task: speech
  model:
    streaming: true

optim:
  lr: 1.0e-3
