"""Attention that costs what its pattern attends to."""
