"""Keep statistics that have no mask term from taking holes in the mask for clustering."""

import numpy as np

from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.statistics.xi_rp_pi import DISTANT

# The share of w(theta) that a mask may add. It raises the mass by about as much.
_TOLERATED = 0.1


def distant_correlation(data: DataSet) -> tuple[float, float] | None:
    """Return the mean xi of clusters so distant that only a mask adds any, and its error."""
    measured = data.line_of_sight
    if not (
        measured and (far := (measured.rows.pi_min > DISTANT) & (measured.galaxy_ends == 0)).any()
    ):
        return None
    weight = 1 / measured.rows.shot_variance[far]
    return float(np.average(measured.rows.xi[far], weights=weight)), float(weight.sum() ** -0.5)


def require_sound_mask(data: DataSet, statistic: str) -> None:
    """Refuse a footprint that the catalogue drew, unless distant pairs show that it is good."""
    if data.line_of_sight and data.line_of_sight.uneven_depth:
        raise InputError(
            f"The randoms do not follow the survey's depth, and {statistic} would take that for "
            "clustering. Fit xi(R, pi), which allows for it, as pipelines/mass_richness.ini does; "
            "or measure again with the survey's own randoms."
        )
    if not data.survey.edge_from_clusters:
        return
    found = "Without xi(R, pi) at large pi, nothing shows whether it has any"
    if distant := distant_correlation(data):
        (mask, error), angles = distant, data.require("wtheta")
        w = np.average(angles.w, weights=angles.error**-2)
        if np.hypot(mask, error) < _TOLERATED * w:
            return
        found = f"Distant pairs show that they add {mask:.3f} +- {error:.3f} to a w of {w:.2f}"
    raise InputError(
        f"The footprint was drawn by the catalogue, and {statistic} would take its unseen holes "
        f"for clustering. {found}. Fit xi(R, pi), which marginalises over them, as "
        "pipelines/mass_richness.ini does; or measure again with the survey's own mask."
    )
