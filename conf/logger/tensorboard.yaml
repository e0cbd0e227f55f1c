tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: ${run_dir}
  name: tensorboard
  default_hp_metric: false
