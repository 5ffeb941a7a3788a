"""Where pickles of the first release look for these names."""

from ._records.loader import _Progress, _Sampler

__all__ = ["_Progress", "_Sampler"]
