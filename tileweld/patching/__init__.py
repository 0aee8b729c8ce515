"""`patch`, which makes an existing model run fused kernels, and its inverse `unpatch`."""

from tileweld.patching.api import patch, unpatch
from tileweld.patching.report import Report

__all__ = ["Report", "patch", "unpatch"]
