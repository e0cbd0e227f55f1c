defaults:
  - translator
  - _self_

dim: 256
heads: 4
feed_forward_dim: 1024
encoder_layers: 4
decoder_layers: 4
