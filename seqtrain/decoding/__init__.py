"""Search, and the objects that `seqtrain.load` returns."""
