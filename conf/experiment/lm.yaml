# @package _global_
# A language model of your own text. Choose the size with model=.
defaults:
  - override /data: text
  - override /model: lm_small

task: language
cuda_graphs: true  # on a GPU, replay each step's forward and backward pass as one graph
compile: false  # true fuses the blocks' elementwise work with torch.compile, which first takes some time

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
