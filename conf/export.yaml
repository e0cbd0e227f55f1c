defaults:
  - command
  - _self_

checkpoint: ???  # a run directory, a checkpoint file, a model's folder or a hub name
model_class: null  # if the model is your own, such as my_package.MyModel
output: ???  # a folder that is empty or does not exist yet
onnx: null  # a transducer's files for sherpa-onnx: null writes them if it can run the model, true insists, false does not
labels_per_frame: 10  # that its search may emit, for an RNN-T with Kaldi's features; 10 gives seqtrain's transcripts
chunk_ms: null  # of a streaming model's streaming_encoder.onnx; null is the middle size of its training
