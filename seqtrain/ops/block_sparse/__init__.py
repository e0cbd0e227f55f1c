"""A linear layer whose weight is stored as the blocks that a mask keeps."""
