task: speech
run_dir: speech/run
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
  kind: char
  vocab_size: 500
checkpoints:
  every_n_steps: 1000
  every_minutes: 10
  keep_best: 1
data:
  train: demo:val
  weights: null
  val: null
  test: null
  download: false
  batch_seconds: 10
  batch_size: null
  buckets: 6
  repeat: 1
  pad_seconds: 0.1
  pad_labels: 1
  min_duration: 0.1
  max_duration: 30
  speeds:
  - 0.9
  - 1.0
  - 1.1
  gain_db: 6
  unreadable_share: 0.01
  workers: 0
  cache_seconds: 1200
  seed: 0
model:
  architecture: transducer
  features:
    sample_rate: 8000
    mel_bins: 40
    window_ms: 25
    hop_ms: 10
    low_freq: 20
    high_freq: -400
    preemphasis: 0.97
  spec_augment:
    freq_masks: 2
    freq_width: 8
    time_masks_per_frame: 0.01
    time_width: 10
  encoder:
    dim: 16
    layers: 1
    heads: 2
    feed_forward_dim: 16
    subsampling: 4
    subsampling_channels: 2
    conv_kernel: 3
    conv_norm: batch
    dropout: 0.0
    attention_dropout: 0.0
    attention_window: null
    bias: true
    scale_input: true
  streaming: false
  chunks:
    sizes_ms:
    - 80
    - 160
    - 320
    - 640
    - 1280
    left_context_ms: 2560
    full_context_share: 0.25
  predictor:
    kind: stateless
    dim: 8
    context: 2
    layers: 1
    dropout: 0.1
  joint:
    dim: 8
    activation: tanh
    dropout: 0.0
    durations: null
    sigma: 0.0
  ctc_weight: 1.0
  fastemit_lambda: 0.0
  delay_penalty: 0.0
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
  gradient_clip_val: 5.0
  val_check_interval: 2
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  log_every_n_steps: 50
