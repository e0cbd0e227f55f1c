# For a translator. Null keeps the run's own; see experiment/translate.yaml.
decoding:
  threshold: null
  beam_size: null
  length_penalty: null
