defaults:
  - translator
  - _self_

dim: 512
heads: 8
feed_forward_dim: 2048
encoder_layers: 6
decoder_layers: 6
