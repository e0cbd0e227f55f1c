defaults:
  - command
  - _self_

checkpoint: ???  # a run directory, a checkpoint file, a model's folder or a hub name
output: ???  # a folder that is empty or does not exist yet
