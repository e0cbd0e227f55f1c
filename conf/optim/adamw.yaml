lr: 1.0e-3  # the peak
betas: [0.9, 0.98]
weight_decay: 0.01
warmup_share: 0.1  # of the run's steps; a cosine decay fills the rest
final_lr_share: 0.01  # of the peak
average_decay: 0.999  # of the moving average of the weights that is validated and saved; 0 turns it off
