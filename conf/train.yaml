defaults:
  - command
  - _self_
  - data: speech
  - model: conformer_small
  - optim: adamw
  - trainer: default
  - logger: [csv, tensorboard]
  - experiment: asr_demo
  - finetune: null

task: speech
run_dir: runs/${hydra:runtime.choices.experiment}
checkpoint: null  # with finetune=RECIPE, the run directory or checkpoint to start from
model_class: null  # your own, such as my_package.MyModel; see docs/extending.md
data_class: null
normalization: none  # of speech transcripts when errors are counted; or lower, or lower_no_punctuation
seed: 0
threads: null  # of PyTorch on the CPU; null leaves it one a core
cuda_graphs: true  # on a GPU, replay the forward and backward pass of each shape of batch as one graph
compile: false  # true fuses elementwise work with torch.compile, which first takes some time; gpu does so only on one
distributed_backend: null  # nccl on GPUs and gloo on CPUs; with gloo, ranks may share a GPU
max_skipped_steps: 20  # so many steps in a row with a loss or gradient that is not finite end the run

tokenizer:
  kind: bpe  # bpe, unigram, word or char
  vocab_size: 500  # at most; char takes every character

checkpoints:
  every_n_steps: 1000  # how often last.ckpt is rewritten, from which the same command resumes
  every_minutes: 10  # and at the latest
  keep_best: 3
