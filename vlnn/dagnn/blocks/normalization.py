"""Normalisation over the batch, across channels and across space."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from matlab_compat import Struct
from vlnn.base.errors import GraphError, ShapeError
from vlnn.base.geometry import Epilogue
from vlnn.base.settings import settings
from vlnn.dagnn import options
from vlnn.dagnn.arrays import Size
from vlnn.dagnn.layer import Arrays, Derivatives, ElementWise, ParamSizes, Unary, as_op, field
from vlnn.dagnn.options import option
from vlnn.dagnn.text import dims
from vlnn.ops.bnorm import batch_moments, check_sigmas, vl_nnbnorm
from vlnn.ops.data import is_empty
from vlnn.ops.normalization import vl_nnnoffset, vl_nnnormalize, vl_nnnormalizelp, vl_nnspnorm
from vlnn.ops.parallel import sum_to
from vlnn.ops.shapes import four, lrn_parameters
from vlnn.ops.sums import apply_steps, scale


class BatchNorm(ElementWise):
    """`vl_nnbnorm`, with the parameters gain, bias and moments. Test mode uses those moments.

    Their "derivative" is the batch's moments; times the batch size where losses are summed, since
    the trainer then divides by it.
    """

    numChannels = option(options.optional(options.integer), None)
    epsilon = option(options.real, 1e-5)
    opts = option(options.name_values, ["NoCuDNN"])

    _param_count = (2, 3)

    @property
    def moments(self) -> Any:
        """Those of the last batch, between its forward and backward passes."""
        return getattr(self._leftovers, "moments", None)

    @moments.setter
    def moments(self, moments: Any) -> None:
        self._leftovers.moments = moments

    def _stored_moments(self, params: Arrays) -> Any:
        """The moments to use in place of the batch's, if any."""
        stored = params[2] if self._testing() and len(params) > 2 else None
        return None if is_empty(stored) else stored

    def _steps(self, x: Any, params: Arrays) -> Epilogue:
        """The normalisation, as steps that a kernel can carry. Stored moments make `x` needless."""
        moments = self._stored_moments(params)
        if self._testing() and getattr(self._leftovers, "vetted", self) is not moments:
            check_sigmas(moments)
            self._leftovers.vetted = moments
        if moments is None:
            moments = self.moments = as_op("vl_nnbnorm", batch_moments, x, self.epsilon)
        return Epilogue(gain=params[0], offset=params[1], moments=moments)

    def forward(self, inputs: Arrays, params: Arrays) -> Arrays:
        return [as_op("vl_nnbnorm", apply_steps, inputs[0], self._steps(inputs[0], params))]

    def backward(self, inputs: Arrays, params: Arrays, derOutputs: Arrays) -> Derivatives:
        stored, own = self._stored_moments(params), vars(self._leftovers).pop("moments", None)
        dx, dgain, dbias, moments = vl_nnbnorm(
            inputs[0],
            params[0],
            params[1],
            derOutputs[0],
            epsilon=self.epsilon,
            moments=own if stored is None else stored,
            frozen=stored is not None,
            nargout=4,
        )
        return [dx], [dgain, dbias, self._weighted(moments, inputs[0])][: len(params)]

    def _weighted(self, moments: Any, x: Any) -> Any:
        """The moments as a derivative. In test mode, the parameter itself is not handed out."""
        batch = four(x.shape)[3] if settings().losses == "sum" else 1
        return moments * batch if batch > 1 or self._testing() else moments

    def initParams(self) -> Arrays:
        gain = next(iter(self._param_sizes()), None)
        channels = self.numChannels or (gain and math.prod(gain))
        if not channels:
            raise GraphError("BatchNorm needs numChannels to make its parameters")
        gain_and_bias = [np.full((channels, 1), value, np.float32) for value in (1, 0)]
        return [*gain_and_bias, np.zeros((channels, 2), np.float32)]

    def _attached(self) -> None:
        assert self.net is not None
        for name in self.net.layers[self.layerIndex].params[2:]:
            moments = self.net.params[name]
            moments.trainMethod, moments.learningRate = "average", 0.1

    def _missing_params(self, params: ParamSizes) -> list[int]:
        return super()._missing_params(params[:2])

    def _output_sizes(self, inputs: Sequence[Size], params: ParamSizes) -> list[Size]:
        channels = inputs[0][2]
        for name, size in zip(("the gain", "the bias"), params, strict=False):
            self._check_per_channel(name, size, channels)
        moments = params[2] if len(params) > 2 else None
        if moments and abs(math.prod(moments) - 2 * channels) > 0:
            raise ShapeError(
                f"the moments are {dims(moments[:2])}; {channels} channels need {channels}x2"
            )
        return [inputs[0]]


class LRN(Unary, ElementWise):
    """`vl_nnnormalize`, with `param` = [window kappa alpha beta]."""

    param = option(options.reals_of(4), [5, 1, 0.0001 / 5, 0.75])

    def _apply(self, x: Any, dzdy: Any) -> Any:
        return vl_nnnormalize(x, self.param, dzdy)

    def _output_sizes(self, inputs: Sequence[Size], params: ParamSizes) -> list[Size]:
        lrn_parameters(self.param)
        return [inputs[0]]


class NormOffset(Unary, ElementWise):
    """`vl_nnnoffset`, with `param` = [scale exponent]."""

    param = option(options.reals_of(2), [1, 0.5])

    def _apply(self, x: Any, dzdy: Any) -> Any:
        return vl_nnnoffset(x, self.param, dzdy)


class SpatialNorm(Unary, ElementWise):
    """`vl_nnspnorm`, with `param` = [height width alpha beta]."""

    param = option(options.reals_of(4), [2, 2, 10, 2])

    def _apply(self, x: Any, dzdy: Any) -> Any:
        return vl_nnspnorm(x, self.param, dzdy)

    def _windows(self, inputs: Sequence[Size]) -> list[list[Struct]]:
        return [[field([side // 2 * 2 + 1 for side in self.param[:2]], (1, 1), (1, 1))]]

    def _scratch(self, inputs: Sequence[Size], outputs: Sequence[Size], direction: str) -> float:
        return min(math.prod(inputs[0]), settings().workspace / 4) * (direction == "backward")


class Normalize(ElementWise):
    """Scales each pixel to unit length, then by a weight for each channel, or one for all."""

    # Files hold these two, and mcnExtraLayers ignores them too.
    channelShared = option(options.optional(options.flag), None)
    acrossSpatial = option(options.optional(options.flag), None)

    _param_count = (1, 1)

    def _unit(self, x: Any, dzdy: Any = None) -> Any:
        return vl_nnnormalizelp(x, dzdy, epsilon=float(np.finfo(x.dtype).tiny))

    def forward(self, inputs: Arrays, params: Arrays) -> Arrays:
        return [scale(self._unit(inputs[0]), params[0].reshape(1, 1, -1))]

    def backward(self, inputs: Arrays, params: Arrays, derOutputs: Arrays) -> Derivatives:
        (x,), (dy,), weights = inputs, derOutputs, params[0].reshape(1, 1, -1)
        dweights = sum_to(scale(dy, self._unit(x)), weights.shape)
        return [self._unit(x, scale(dy, weights))], [dweights.reshape(params[0].shape)]

    def _output_sizes(self, inputs: Sequence[Size], params: ParamSizes) -> list[Size]:
        if params and params[0] != (1, 1, 1, 1):
            self._check_per_channel("the weight", params[0], inputs[0][2])
        return [inputs[0]]

    def _scratch(self, inputs: Sequence[Size], outputs: Sequence[Size], direction: str) -> float:
        return math.prod(inputs[0])
