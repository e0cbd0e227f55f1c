task: language
run_dir: language/run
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
  kind: bytes
  vocab_size: 8000
checkpoints:
  every_n_steps: 1000
  every_minutes: 10
  keep_best: 1
data:
  train: demo:python
  weights: null
  val: null
  test: null
  val_share: 0.002
  test_share: 0.0
  field: text
  raw: false
  batch_tokens: 1024
  overlap: 0.5
  cache_dir: null
  workers: 0
  seed: 0
model:
  architecture: sparse_transformer
  dim: 32
  heads: 2
  layers: 1
  context: 32
  key_heads: null
  query_key_norm: false
  patterns:
  - kind: window
    size: 32
  - kind: fixed
    block: 32
    summary: 8
  feed_forward:
    expansion: 1
    density: 0.5
    block_size: 16
    dropout: 0.0
  ngrams:
    orders:
    - 2
    - 3
    buckets: 16
    dropout: 0.1
    sparse: false
  memory:
    layers: []
    keys: 128
    heads: 4
    top_k: 16
    key_dim: 64
    sparse: false
  dropout: 0.0
  embedding_dropout: 0.0
  token_dropout: 0.0
  consistency_weight: 0.0
  activation_checkpointing: false
optim:
  lr: 0.1
  betas:
  - 0.9
  - 0.98
  weight_decay: 0.1
  warmup_share: 0.05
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
  max_tokens: 8
  temperature: 0.7
  top_k: 0
  top_p: 1.0
  seed: null
