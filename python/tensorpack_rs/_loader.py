"""Where pickles of the first release look for these names."""

from ._records.loader import _Progress
from ._records.sampler import _Sampler

__all__ = ["_Progress", "_Sampler"]
