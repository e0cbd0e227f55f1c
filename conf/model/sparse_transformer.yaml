# What every size shares. Choose one of the lm_* files, which fill in the rest.
architecture: sparse_transformer

dim: ???
heads: ???
layers: ???
context: ???  # tokens in a training window
key_heads: null  # null is as many as heads
query_key_norm: false  # true bounds the attention scores, for a high learning rate

# The layers take these in turn: {kind: fixed, block: 128, summary: 32}, {kind: strided, stride: 128},
# {kind: window, size: 256} or {kind: dense}.
patterns:
  - {kind: fixed, block: 128, summary: 32}

feed_forward:
  expansion: 4  # the hidden width over dim
  density: 0.25  # the share of the blocks that are stored; 1 is nn.Linear
  block_size: ???  # 128 is the fastest on a GPU; at most dim * density
  dropout: 0.0  # of the hidden features

ngrams:
  orders: [2, 3]  # [] is a plain embedding
  buckets: 16384  # rows of the table that the n-grams share
  dropout: 0.1  # of whole n-grams
  sparse: false  # true updates only the rows that a step used, which pays for a huge table but rules out CUDA graphs

memory:
  layers: []  # those with a product-key memory, counted from 0
  keys: 128  # a memory has keys ** 2 values
  heads: 4
  top_k: 16  # values that a head reads
  key_dim: 64
  sparse: false  # as for the n-grams

dropout: 0.1  # of what each part of a block adds
embedding_dropout: 0.0
token_dropout: 0.0  # the share of the input tokens that training hides
consistency_weight: 0.0  # above 0, each window runs twice and the two predictions teach each other
activation_checkpointing: false  # true keeps only each block's input, and computes the rest again
