# What every size shares. Choose one of the translator_* files, which fill in the rest.
architecture: translator

dim: ???
heads: ???
feed_forward_dim: ???
encoder_layers: ???
decoder_layers: ???
dropout: 0.1
label_smoothing: 0.1
consistency_weight: 0.0  # above 0, each sentence runs twice and the two predictions teach each other

policy:
  kind: lookback  # learned: lookback, chunkwise or hard; fixed: wait_k or offline
  unit: word  # or piece: what the policy and the latency losses count, and where a head may stop
  stride: 1  # a head may stop only at every stride-th unit
  k: null  # wait_k's head start; null is 3
  chunk_size: null  # pieces that a chunkwise head sees; null is 4
  heads: 1  # monotonic heads in a layer, each leading an equal share of its attention heads; null is one each
  shared: false  # true lets the first layer's heads lead every layer
  sample: true  # train along paths drawn from the policy; false trains on the expected attention
  noise: 0.0  # the standard deviation of what training adds to the energies
  warmup_share: 0.25  # of the run's steps, in which heads stop at random, with a probability of sigmoid(energy_bias)
  energy_bias: -1.5  # where the energies start
  temperature: 1.0

latency:  # the losses of a learned policy
  dal_weight: 0.0  # differentiable average lagging
  mean_weight: 0.035  # the mean lag, which unlike DAL rewards catching up after a wait
  variance_weight: 0.0  # of the heads' delays
  free_lag: 0.0  # a sentence's lag costs only what exceeds this
