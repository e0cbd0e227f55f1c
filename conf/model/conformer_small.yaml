defaults:
  - transducer
  - _self_

encoder:
  dim: 192
  layers: 8
  heads: 4
  feed_forward_dim: 768
  subsampling: 4
  subsampling_channels: 64
  conv_kernel: 15
predictor:
  dim: 128
joint:
  dim: 256
