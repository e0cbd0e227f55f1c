# A split is a text file, a JSONL file or a folder of them, or a list of these. Files may be gzipped.
# It may also be named sets of those, {new: X, old: Y}. Held-out sets are then scored apart as well as together.
train: ???
weights: null  # each named training set's share, as in {new: 3, old: 1}; null goes by their sizes
val: null
test: null
val_share: 0.1  # without `val`, this much of the end of `train` is held out; 0 trains without validation
test_share: 0.0  # the same without `test`; it follows the validation set
field: text  # of a JSONL line
raw: false  # true takes any bytes as they are; false wants UTF-8, drops a byte-order mark and ends each line in a line feed

batch_tokens: 16384  # a batch has as many windows of model.context as fit, and at least one
overlap: 0.5  # the share of a held-out window that is only context for the rest

cache_dir: null  # of the tokenised text; null is tokens/ in seqtrain's cache
workers: 0
seed: ${seed}
