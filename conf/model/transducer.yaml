# What every size shares. Choose one of the conformer_* files, which fill in the rest.
architecture: transducer

features:
  sample_rate: 16000
  mel_bins: 80
  window_ms: 25
  hop_ms: 10
  low_freq: 20
  high_freq: -400  # counted down from the Nyquist frequency
  preemphasis: 0.97

spec_augment:
  freq_masks: 2
  freq_width: 27
  time_masks_per_frame: 0.01
  time_width: 30

encoder:
  dim: ???
  layers: ???
  heads: ???
  feed_forward_dim: ???
  subsampling: 4  # or 8
  subsampling_channels: 128
  conv_kernel: 31
  conv_norm: batch  # or layer
  dropout: 0.1
  attention_dropout: 0.0
  attention_window: null  # frames that a query sees on each side; null is all
  bias: true
  scale_input: true

streaming: false  # true makes the convolutions causal and trains attention in chunks; see docs/streaming.md
chunks:  # of a streaming model
  sizes_ms: [80, 160, 320, 640, 1280]  # each batch draws one
  left_context_ms: 2560  # how far before its chunk a frame attends
  full_context_share: 0.25  # of the batches, which train as offline use runs

predictor:
  kind: stateless  # or lstm
  dim: ???
  context: 2  # labels that a stateless predictor sees
  layers: 1  # of an LSTM
  dropout: 0.1

joint:
  dim: ???
  activation: tanh  # or relu
  dropout: 0.0
  durations: null  # a list such as [0,1,2,3,4] makes a token-and-duration transducer (TDT)
  sigma: 0.0  # TDT's under-normalisation of the token logits

ctc_weight: 0.3  # of an auxiliary CTC loss on the encoder; 0 leaves it out
fastemit_lambda: 0.0
delay_penalty: 0.0
