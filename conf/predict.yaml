defaults:
  - command
  - decoding
  - _self_

checkpoint: ???  # a run directory or a checkpoint file
# Speech: an audio file, a folder or a manifest. Translation: a text file; without one, standard input. Or a list.
# Language: the prompt, or a file that holds it; without one, standard input.
input: null
sample_rate: null  # speech without input: of the raw 16-bit mono samples on standard input; null is the model's
device: null  # the GPU if there is one
batch_seconds: 120  # speech
batch_tokens: 8192  # translation
