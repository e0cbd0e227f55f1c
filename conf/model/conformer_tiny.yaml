defaults:
  - transducer
  - _self_

encoder:
  dim: 64
  layers: 2
  heads: 4
  feed_forward_dim: 256
  subsampling: 4
  subsampling_channels: 16
  conv_kernel: 15
predictor:
  dim: 32
joint:
  dim: 64
