"""Where pickles of the first release look for these names."""

from ._tensors.reader import TensorInfo, _Elements, _reopen

__all__ = ["TensorInfo", "_Elements", "_reopen"]
