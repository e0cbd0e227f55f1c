defaults:
  - sparse_transformer
  - _self_

dim: 1024
heads: 8
layers: 24
context: 4096

patterns:
  - {kind: window, size: 256}
  - {kind: fixed, block: 128, summary: 32}

feed_forward:
  block_size: 128
