"""Training that starts from a checkpoint: an overlay on the loop that every task shares."""
