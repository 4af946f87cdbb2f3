"""The matter terms of w(theta) as modules get them: options, cosmology and photo-z scale."""

from collections.abc import Callable, Sequence

import numpy as np
from cosmosis import DataBlock
from scipy.interpolate import CubicSpline

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.errors import InputError
from clustercal.host.parameters import read_parameters
from clustercal.host.stage import Setup, Stage
from clustercal.host.universe import PHOTOZ_SCALE, per_cosmology, photoz_scale_limits
from clustercal.probes.wtheta import Physics, Projection, matter_templates


def matter_terms(
    stage: Stage,
    setup: Setup,
    physics: Physics,
    plan: Callable[[Physics, Sequence[float]], Projection],
) -> Callable[[DataBlock], FloatArray]:
    """Return a function that gives w_dd, w_dv, w_vd and w_vv of a block, end to end.

    `plan` lays out the rows, for each of some factors on the photo-z errors.
    """
    parameters = []
    if (PHOTOZ_SCALE.section, PHOTOZ_SCALE.name) in setup.limits:
        if not physics.photoz:
            raise InputError(
                "[photoz] scatter_scale does nothing with photoz = F. Remove one of them."
            )
        parameters = [PHOTOZ_SCALE]
    stage.parameters += parameters
    low, high = photoz_scale_limits(setup)
    # Even steps in the square root crowd the scales near zero, where w bends most.
    scales = np.linspace(low**0.5, high**0.5, 12 if high > low else 1) ** 2
    projection = plan(physics, scales.tolist())
    blend = CubicSpline(scales, np.eye(len(scales))) if high > low else None

    def compute(universe: Universe) -> FloatArray:
        return matter_templates(projection, universe).reshape(len(scales), -1)

    at_scales = per_cosmology(stage, setup, compute, signed=True)

    def terms(block: DataBlock) -> FloatArray:
        tabulated, scale = at_scales(block), read_parameters(block, parameters)
        return tabulated[0] if blend is None else blend(np.squeeze(scale)) @ tabulated

    return terms
