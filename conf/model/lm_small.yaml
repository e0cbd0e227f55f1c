defaults:
  - sparse_transformer
  - _self_

dim: 512
heads: 8
layers: 6
context: 1024

patterns:
  - {kind: window, size: 256}
  - {kind: fixed, block: 128, summary: 32}

feed_forward:
  block_size: 128
