defaults:
  - command
  - decoding
  - _self_

checkpoint: ???  # a run directory or a checkpoint file
model_class: null  # if the model is your own, such as my_package.MyModel
# Speech: an audio file, a folder or a manifest. Translation: a text file; without one, standard input. Or a list.
# Language: the prompt, or a file that holds it; without one, standard input.
input: null
sample_rate: null  # speech without input: of the raw 16-bit mono samples on standard input; null is the model's
device: null  # the GPU if there is one
batch_tokens: 8192  # translation

# For speech in files.
batch_seconds: 120
format: null  # text, or with word times jsonl or srt; null is text, and jsonl for an alignment
output: null  # with format=srt: a folder to get a file for each recording
align: false  # time the corpus's own transcripts, in place of recognising the speech
text: null  # the transcript to align with a single recording
text_file: null  # or a file that holds it
