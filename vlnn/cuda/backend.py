"""The GPU's implementation of `vlnn.base.backend.Backend`."""

from vlnn.cuda.array import contiguous, empty, from_host, zeros
from vlnn.cuda.bnorm import bnorm_backward, channel_moments, channel_sums
from vlnn.cuda.concat import concatenate, separate
from vlnn.cuda.conv.execute import conv_backward_data, conv_backward_filters, conv_forward
from vlnn.cuda.elementwise import apply_epilogue, relu_backward
from vlnn.cuda.launch import run, run_checked
from vlnn.cuda.lrn import lrn_backward, lrn_forward
from vlnn.cuda.meter import GpuMeter as meter
from vlnn.cuda.pooling import pool_backward, pool_forward
from vlnn.cuda.softmax import softmax_backward, softmax_forward

__all__ = [
    "apply_epilogue",
    "bnorm_backward",
    "channel_moments",
    "channel_sums",
    "concatenate",
    "contiguous",
    "conv_backward_data",
    "conv_backward_filters",
    "conv_forward",
    "empty",
    "from_host",
    "lrn_backward",
    "lrn_forward",
    "meter",
    "pool_backward",
    "pool_forward",
    "relu_backward",
    "run",
    "run_checked",
    "separate",
    "softmax_backward",
    "softmax_forward",
    "zeros",
]
