# @package _global_
# NVIDIA's Parakeet on a CPU: the encoder is frozen and its outputs cached, and a small vocabulary makes the joint cheap.
defaults:
  - full

checkpoint: nvidia/parakeet-tdt-0.6b-v3

finetune:
  task: speech
  model:
    predictor:
      dropout: 0.2
    joint:
      dropout: 0.1
  vocabulary: new  # keep retains the 8,192 pieces of 25 languages
  freeze: [encoder, predictor.lstm]
  learning_rates:
    joint.output: 3.0e-2
    predictor.embedding: 3.0e-2
  cache_dir: runs/encoder_cache  # 184 MB an hour of audio, which runs share; null runs the encoder at every step

tokenizer:
  kind: bpe
  vocab_size: 64  # raise it for a larger alphabet, or more speech

data:
  batch_seconds: 60
  speeds: [1.0]  # each further speed is another copy in the cache
  gain_db: 0

optim:
  lr: 5.0e-3
  weight_decay: 0.01

trainer:
  max_steps: 300
  val_check_interval: 150

checkpoints:
  keep_best: 1  # each holds the encoder's 2.4 GB
