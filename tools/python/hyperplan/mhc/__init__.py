"""Manifold-constrained hyper-connections: four residual streams, mixed by fused kernels."""

from hyperplan.mhc.boundary import mhc_boundary, mhc_collapse
from hyperplan.mhc.layers import HyperConnection, StreamState, enter_streams, leave_streams

__all__ = [
    "HyperConnection",
    "StreamState",
    "enter_streams",
    "leave_streams",
    "mhc_boundary",
    "mhc_collapse",
]
