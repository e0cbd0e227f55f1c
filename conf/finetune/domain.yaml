# @package _global_
# A recogniser for a new domain or language: a new vocabulary, and low-rank adapters in a frozen encoder.
defaults:
  - full

finetune:
  task: speech
  vocabulary: new  # extend also keeps the pieces that the new data lacks
  freeze: [encoder]
  lora:
    layers: [encoder]  # [] leaves the encoder as it is

optim:
  lr: 3.0e-3
