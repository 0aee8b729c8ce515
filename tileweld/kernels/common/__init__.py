"""Device functions and host helpers that several kernels share."""

from tileweld.kernels.common import views

__all__ = ["views"]
