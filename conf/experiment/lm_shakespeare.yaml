# @package _global_
# The 1.1 MB of tiny Shakespeare, whose last 10% is the validation set. So little text needs much regularisation.
defaults:
  - lm

data:
  train: data/tinyshakespeare.txt

model:
  dropout: 0.2
  embedding_dropout: 0.1
  token_dropout: 0.05
  consistency_weight: 1.0
  query_key_norm: true
  feed_forward:
    dropout: 0.1
  ngrams:
    dropout: 0.5

optim:
  lr: 2.0e-3
  weight_decay: 1.0

trainer:
  max_steps: 1500
  val_check_interval: 1500

checkpoints:
  every_n_steps: 1500
  keep_best: 1
