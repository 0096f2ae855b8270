"""The importer of PyTorch's graphs of ATen operators, for `from_torch` and for `torch.compile`."""
