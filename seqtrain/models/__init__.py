"""The models, as plain `nn.Module`s."""
