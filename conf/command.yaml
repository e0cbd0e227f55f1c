# What the commands share: seqtrain, not Hydra, owns the run directory and the log.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: .
  help:
    header: "Usage: seqtrain ${hydra.job.config_name} [key=value ...] [--multirun] [--cfg job] [--config-dir DIR]\n"
    footer: "Hydra reads the settings; --hydra-help lists its flags."
