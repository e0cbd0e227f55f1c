# A split is a two-column .tsv file, or the prefix of the files PREFIX.<source> and PREFIX.<target>, or a list of them.
train: ???
val: ???  # null trains without validation
test: null
source: null  # the languages' file extensions, such as de and en
target: null

batch_tokens: 8192  # pieces on each side of a batch, padding included
buckets: 30  # ranges of length; fewer give better-mixed batches with more padding
repeat: 1  # passes over the training set in an epoch; raise it for a small set, whose batches then come fuller
max_length: 256  # training leaves out pairs with more pieces than this on a side

workers: 0
seed: ${seed}
