"""The bridge to PyTorch. It is imported only once a torch tensor has been seen."""
