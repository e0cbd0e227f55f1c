# @package _global_
# Speech recognition on your own corpus, of some ten to a hundred hours. Choose the size with model=.
defaults:
  - override /model: conformer_small

compile: gpu
