# @package _global_
# A language model of your own text. Choose the size with model=.
defaults:
  - override /data: text
  - override /model: lm_small

task: language

tokenizer:
  kind: bytes  # or SentencePiece's bpe or unigram
  vocab_size: 8000  # at most, for those two

optim:
  weight_decay: 0.1
  warmup_share: 0.05

trainer:
  gradient_clip_val: 1.0

decoding:
  max_tokens: 500
  temperature: 1.0  # 0 takes the likeliest token
  top_k: 0  # draw among this many of the likeliest; 0 is all
  top_p: 1.0  # and among the fewest of those that hold this much of their probability
  seed: null  # null draws anew each time
