# @package _global_
# Go on training all of a checkpoint, with a fresh optimizer. Every other recipe starts from this file.
checkpoint: ???
run_dir: runs/${hydra:runtime.choices.experiment}-${hydra:runtime.choices.finetune}

# A pattern covers the parts that it names and all within them: encoder, encoder.blocks.0, '*.attention'.
finetune:
  task: null  # the one that a recipe is for; null is any
  model: null  # a recipe's changes to the checkpoint's model settings; the command line's model.* come on top
  vocabulary: keep  # or extend or new, which learn pieces as tokenizer.* says
  replace: []  # patterns of parts that start afresh, and so need not fit the checkpoint
  freeze: []  # patterns of parts that do not train
  unfreeze_after: null  # steps
  learning_rates: null  # peak rates in place of optim.lr, by pattern: {encoder: 1e-5}
  lora:
    layers: []  # patterns of linear layers that train a low-rank addition in place of their matrix
    rank: 8
    alpha: 16  # the addition is scaled by alpha / rank

optim:
  lr: 3.0e-4

trainer:
  max_steps: 2000
  val_check_interval: 500
  num_sanity_val_steps: -1  # validate before the first step too; 0 does not
