# @package _global_
# LibriSpeech's 960 hours, unpacked under `corpus`: about 40 passes, on one GPU.
# data.download=true fetches the parts that are missing, about 60 GB in all.
defaults:
  - override /model: conformer_medium

corpus: data/LibriSpeech
compile: gpu

data:
  train:
    - ${corpus}/train-clean-100
    - ${corpus}/train-clean-360
    - ${corpus}/train-other-500
  val: ${corpus}/dev-clean
  test: ${corpus}/test-clean
  batch_seconds: 700
  max_duration: 20
  workers: 8

optim:
  warmup_share: 0.05
  average_decay: 0.9998

trainer:
  max_steps: 200000
  val_check_interval: 5000
