defaults:
  - translator
  - _self_

dim: 1024
heads: 16
feed_forward_dim: 4096
encoder_layers: 6
decoder_layers: 6
