"""Whether the clusters' bias from their correlation with galaxies agrees with their own."""

import numpy as np
from scipy.linalg import solve

from clustercal.inference.fitting import Fit, derivatives
from clustercal.inference.posterior import Posterior
from clustercal.report.nulls import NullTest


def own_over_cross_bias(posterior: Posterior, fit: Fit) -> tuple[float, float] | None:
    """Return the clusters' bias from their own pairs over that from galaxies, and its error.

    Notes
    -----
    The rows of two clusters get a free amplitude, the square of that ratio. It is fitted to first
    order about the best fit, along with every parameter.
    """
    fitted = posterior.fitted_rows("line_of_sight")
    if not (fitted and posterior.data.galaxies):
        return None
    measured = posterior.data.require("line_of_sight")
    kind = np.rint(fitted.merge(measured.galaxy_ends))
    if not ((kind == 1).any() and (kind == 2).any()):
        return None
    theory = posterior.predict(fit.point, "line_of_sight")
    slopes = derivatives(lambda x: posterior.predict(x, "line_of_sight"), posterior, fit.point)
    own = theory * (kind == 0)
    weights = solve(fitted.covariance, own, assume_a="pos")
    shared = slopes @ weights
    precision = weights @ own - shared @ fit.covariance @ shared
    excess = weights @ (fitted.merge(measured.rows.xi) - theory) / precision
    return float(1 + excess / 2), float(precision**-0.5 / 2)


def bias_tests(posterior: Posterior, fit: Fit) -> list[NullTest]:
    """Return the test that `own_over_cross_bias` is 1, where the fit has galaxies."""
    if (found := own_over_cross_bias(posterior, fit)) is None:
        return []
    ratio, error = found
    name = f"Clusters' bias from their own pairs over that from galaxies, {ratio:.2f} ± {error:.2f}"
    cure = "Raise [clustering_like] galaxy_r_min, and check the redshifts of both catalogues."
    return [NullTest(name, ((ratio - 1) / error) ** 2, 1, cure=cure, of_mask=False)]
