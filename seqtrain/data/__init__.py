"""Readers, tokenizers and batching."""
