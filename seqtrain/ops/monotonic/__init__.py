"""Expected monotonic alignments, and the soft attention on top of them."""
