# Arguments of Lightning's Trainer. Any other can be given too, as trainer.NAME=VALUE.
accelerator: auto
devices: 1
precision: null  # bf16-mixed on a GPU, 32-true on a CPU
max_steps: 20000
max_epochs: -1
accumulate_grad_batches: 1
gradient_clip_val: 5.0
val_check_interval: 1000  # in batches, across epochs
check_val_every_n_epoch: null
num_sanity_val_steps: 0
log_every_n_steps: 50
