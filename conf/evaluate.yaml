defaults:
  - command
  - decoding
  - trainer: default
  - _self_

checkpoint: ???  # a run directory or a checkpoint file
model_class: null  # if the model is your own, such as my_package.MyModel
data_class: null
run_dir: runs/evaluate  # if it is in use, the results go to a new subfolder
normalization: null  # speech: none, lower or lower_no_punctuation; the run's own unless given
plot: null  # the number of a sentence, from 1, whose path of reads and writes to draw
distributed_backend: null  # with trainer.devices; as in training

data:
  test: ???
  workers: 2
  batch_seconds: null  # speech: 200 unless given
  unreadable_share: null  # speech: 0.01 unless given
  batch_tokens: null  # translation: 8192 unless given; language: the run's own
  source: null  # translation: the run's own unless given
  target: null
  field: null  # language: the run's own unless given
  raw: null
  overlap: null
  cache_dir: null

trainer:
  precision: 32-true
