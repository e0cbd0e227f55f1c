defaults:
  - transducer
  - _self_

encoder:
  dim: 256
  layers: 16
  heads: 4
  feed_forward_dim: 1024
  subsampling: 4
  subsampling_channels: 128
  conv_kernel: 31
predictor:
  dim: 256
joint:
  dim: 512
