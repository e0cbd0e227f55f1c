# Null keeps the run's own.
decoding:
  beam_size: null  # for a recogniser or a translator; 1 is greedy search
  n_best: null  # for a recogniser: how many of the beam's transcripts to give, with their scores
  chunk_ms: null  # for a streaming recogniser; without it, files get the full context and streams a middle size
  window_seconds: null  # for a recogniser: the longest audio that is encoded at once
  segment_seconds: null  # a longer recording is cut at pauses until its parts are this short
  # For a translator; see experiment/translate.yaml.
  threshold: null
  length_penalty: null
  # For a language model; see experiment/lm.yaml.
  max_tokens: null
  temperature: null
  top_k: null
  top_p: null
  seed: null
