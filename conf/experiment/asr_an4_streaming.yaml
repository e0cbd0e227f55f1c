# @package _global_
# asr_an4 with an encoder that streams.
defaults:
  - asr_an4
  - _self_

model:
  streaming: true
  chunks:
    sizes_ms: [40, 80, 160, 320, 640]
