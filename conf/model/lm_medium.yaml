defaults:
  - sparse_transformer
  - _self_

dim: 512
heads: 8
layers: 30
context: 12288

feed_forward:
  block_size: 128
