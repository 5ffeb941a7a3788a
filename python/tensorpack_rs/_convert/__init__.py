"""Conversion among tensor formats."""

# Pickles of the first release name it here.
from .report import Report

__all__ = ["Report"]
