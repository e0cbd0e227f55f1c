defaults:
  - command
  - _self_

checkpoint: ???  # a run directory or a checkpoint file
input: ???  # an audio file, a folder or a manifest, or a list of them
device: null  # the GPU if there is one
batch_seconds: 120
