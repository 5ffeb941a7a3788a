"""PyTorch tensors, and storage for `torch.distributed.checkpoint`. This needs the `torch` extra."""

from ._storage import StorageReader, StorageWriter
from ._tensors import load, save

__all__ = ["StorageReader", "StorageWriter", "load", "save"]
