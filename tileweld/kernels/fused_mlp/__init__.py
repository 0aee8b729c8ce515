"""One or two linear layers after an optional norm. The autotuner chooses how much of that runs in one kernel."""

from tileweld.kernels.fused_mlp.task import FusedMlpBackward, FusedMlpForward

__all__ = ["FusedMlpBackward", "FusedMlpForward"]
