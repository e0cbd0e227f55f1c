defaults:
  - command
  - _self_

checkpoint: ???  # a run directory or a checkpoint file
run_dir: runs/evaluate  # if it is in use, the results go to a new subfolder

data:
  test: ???
  batch_seconds: 200
  workers: 2

trainer:
  accelerator: auto
  devices: 1
  precision: 32-true
