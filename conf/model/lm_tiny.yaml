defaults:
  - sparse_transformer
  - _self_

dim: 128
heads: 4
layers: 2
context: 256

patterns:
  - {kind: window, size: 32}
  - {kind: fixed, block: 32, summary: 8}

feed_forward:
  block_size: 32
