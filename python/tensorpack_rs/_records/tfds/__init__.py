"""The folders of TensorFlow Datasets."""

from .reader import TFDS

__all__ = ["TFDS"]
