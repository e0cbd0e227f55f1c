# A split is a JSONL manifest, a TSV or CSV, a Kaldi directory or a LibriSpeech folder, or a list of them.
# It may also be named sets of those, {new: X, old: Y}. Held-out sets are then scored apart as well as together.
train: ???
weights: null  # each named training set's share, as in {new: 3, old: 1}; null goes by their sizes
val: ???  # null trains without validation
test: null
download: false  # fetch each missing folder that is named after a part of LibriSpeech, such as dev-clean

batch_seconds: 200  # audio in a batch, padding included, before speed perturbation
batch_size: null  # the most utterances in a training batch; null leaves it to batch_seconds
buckets: 30  # ranges of duration; fewer give better-mixed batches with more padding
repeat: 1  # passes over the training set in an epoch; workers idle between epochs, so raise it for a small set
pad_seconds: 0.64  # batches are padded to a multiple of this, since a GPU plans its work anew for each shape
pad_labels: 32  # and their transcripts to a multiple of this

min_duration: 0.1  # training leaves out utterances beyond these limits
max_duration: 30
speeds: [0.9, 1.0, 1.1]
gain_db: 6
unreadable_share: 0.01  # of a split's utterances may be corrupt, and are named and skipped; more stop the run

workers: 4
cache_seconds: 0  # decoded audio of each split that the workers keep between them: 230 MB an hour at 16 kHz
seed: ${seed}
