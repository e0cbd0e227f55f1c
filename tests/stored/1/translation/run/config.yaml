task: translation
run_dir: translation/run
checkpoint: null
model_class: null
data_class: null
normalization: none
seed: 0
threads: 1
cuda_graphs: true
compile: false
distributed_backend: null
max_skipped_steps: 20
tokenizer:
  kind: bpe
  vocab_size: 80
checkpoints:
  every_n_steps: 1000
  every_minutes: 10
  keep_best: 1
data:
  train: demo:val
  weights: null
  val: null
  test: null
  source: null
  target: null
  batch_tokens: 512
  buckets: 6
  repeat: 1
  max_length: 256
  workers: 0
  seed: 0
model:
  architecture: translator
  dim: 8
  heads: 2
  feed_forward_dim: 8
  encoder_layers: 1
  decoder_layers: 1
  dropout: 0.0
  label_smoothing: 0.1
  consistency_weight: 0.0
  policy:
    kind: lookback
    unit: word
    stride: 1
    k: null
    chunk_size: null
    heads: 1
    shared: false
    sample: true
    noise: 0.0
    warmup_share: 0.25
    energy_bias: -1.5
    temperature: 1.0
  latency:
    dal_weight: 0.0
    mean_weight: 0.015
    variance_weight: 0.0
    free_lag: 0.0
optim:
  lr: 0.1
  betas:
  - 0.9
  - 0.98
  weight_decay: 0.01
  warmup_share: 0.1
  final_lr_share: 0.01
  average_decay: 0.999
trainer:
  accelerator: cpu
  devices: 1
  precision: null
  max_steps: 2
  max_epochs: -1
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  val_check_interval: 2
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  log_every_n_steps: 50
decoding:
  threshold: 0.5
  beam_size: 1
  length_penalty: 1.0
