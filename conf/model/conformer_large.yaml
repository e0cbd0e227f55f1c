defaults:
  - transducer
  - _self_

encoder:
  dim: 512
  layers: 18
  heads: 8
  feed_forward_dim: 2048
  subsampling: 8
  subsampling_channels: 256
  conv_kernel: 9
predictor:
  dim: 320
joint:
  dim: 640
