"""The path by which pickles name `Config`."""

from opkiln.tools.runtime.kernel import Config

__all__ = ["Config"]
