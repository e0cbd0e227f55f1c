# @package _global_
# Simultaneous translation on your own corpus, of up to about a million pairs. Choose the size with model=.
defaults:
  - override /data: parallel
  - override /model: translator_small

task: translation

tokenizer:
  vocab_size: 8000

trainer:
  gradient_clip_val: 1.0

decoding:
  threshold: 0.5  # a learned head stops where its probability exceeds this, so a higher one reads further
  beam_size: 1  # over 1 for an offline model only
  length_penalty: 1.0  # a beam ranks by log-probability / length ** length_penalty
