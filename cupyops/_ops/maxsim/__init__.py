"""MaxSim, the late-interaction score of ColBERT. kernels_cu/ops/maxsim.cuh has the outline."""

from .op import MAXSIM, maxsim, maxsim_backward

__all__ = ["MAXSIM", "maxsim", "maxsim_backward"]
