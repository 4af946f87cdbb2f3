"""Keep statistics that have no mask term from taking holes in the mask for clustering."""

import numpy as np

from clustercal.data import DataSet
from clustercal.data.line_of_sight import FIDUCIAL_H0
from clustercal.errors import InputError

# Clusters further apart than this along the line of sight, in Mpc, share only the mask.
_DISTANT = 255 / FIDUCIAL_H0
# The share of w(theta) that a mask may add. It raises the mass by about as much.
_TOLERATED = 0.1


def require_sound_mask(data: DataSet, statistic: str) -> None:
    """Refuse a footprint that the catalogue drew, unless distant pairs show that it is good."""
    if not data.survey.edge_from_clusters:
        return
    found = "Without xi(R, pi) at large pi, nothing shows whether it has any"
    if data.line_of_sight and (far := data.line_of_sight.rows.pi_min > _DISTANT).any():
        rows, angles = data.line_of_sight.rows, data.require("wtheta")
        weight = 1 / rows.shot_variance[far]
        mask, error = np.average(rows.xi[far], weights=weight), weight.sum() ** -0.5
        w = np.average(angles.w, weights=angles.error**-2)
        if np.hypot(mask, error) < _TOLERATED * w:
            return
        found = f"Distant pairs show that they add {mask:.3f} +- {error:.3f} to a w of {w:.2f}"
    raise InputError(
        f"The footprint was drawn by the catalogue, and {statistic} would take its unseen holes "
        f"for clustering. {found}. Fit xi(R, pi), which marginalises over them, as "
        "pipelines/mass_richness.ini does; or measure again with the survey's own mask."
    )
