"""The mark of an object that a compiled PyTorch graph may refer to."""


class HeldById:
    """Base of kernels and ops. Code that torch.compile has traced is guarded on their `id`."""
