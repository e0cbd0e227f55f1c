defaults:
  - transducer
  - _self_

encoder:
  dim: 96
  layers: 3
  heads: 4
  feed_forward_dim: 256
  subsampling: 8
  subsampling_channels: 32
  conv_kernel: 9
predictor:
  dim: 32
joint:
  dim: 96
