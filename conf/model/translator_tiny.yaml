defaults:
  - translator
  - _self_

dim: 64
heads: 2
feed_forward_dim: 128
encoder_layers: 2
decoder_layers: 2
