# @package _global_
# NVIDIA's Parakeet, with its encoder frozen and the outputs of that cached, so that a CPU can train the rest.
defaults:
  - full

checkpoint: nvidia/parakeet-tdt-0.6b-v3

finetune:
  freeze: [encoder]
  cache_dir: runs/encoder_cache  # 184 MB an hour of audio, which runs share; null runs the encoder at every step

data:
  batch_seconds: 60
  speeds: [1.0]  # each further speed is another copy in the cache
  gain_db: 0

optim:
  lr: 1.0e-3
  weight_decay: 0.01

trainer:
  max_steps: 600
  val_check_interval: 100

checkpoints:
  keep_best: 1  # each holds the encoder's 2.4 GB
