# Null keeps the run's own.
decoding:
  # For a translator; see experiment/translate.yaml.
  threshold: null
  beam_size: null
  length_penalty: null
  # For a language model; see experiment/lm.yaml.
  max_tokens: null
  temperature: null
  top_k: null
  top_p: null
  seed: null
