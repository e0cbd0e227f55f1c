# A split is a two-column .tsv file, or the prefix of the files PREFIX.<source> and PREFIX.<target>, or a list of them.
# It may also be named sets of those, {new: X, old: Y}. Held-out sets are then scored apart as well as together.
train: ???
weights: null  # each named training set's share, as in {new: 3, old: 1}; null goes by their sizes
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
