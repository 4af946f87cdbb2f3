"""Whether the clusters' bias from their correlation with galaxies agrees with their own."""

import numpy as np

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
    name = next(filter(posterior.fitted_rows, ("line_of_sight", "galaxy_wtheta")), None)
    if not (name and posterior.data.galaxies):
        return None
    data, fitted = posterior.data, posterior.fitted_rows(name)
    if name == "line_of_sight":
        kind = np.rint(fitted.merge(data.require(name).galaxy_ends))
    else:
        kind = data.galaxy_ends(fitted)
    if not ((kind == 1).any() and (kind == 2).any()):
        return None
    theory = posterior.predict(fit.point, name)
    slopes = derivatives(lambda x: posterior.predict(x, name), posterior, fit.point)
    measured, inverse = (
        posterior.at_start("data_vector", f"{name}_{x}") for x in ("data", "inverse_covariance")
    )
    own = theory * (kind == 0)
    weights = inverse @ own
    shared = slopes @ weights
    precision = weights @ own - shared @ fit.covariance @ shared
    excess = weights @ (measured - theory) / precision
    return float(1 + excess / 2), float(precision**-0.5 / 2)


def bias_tests(posterior: Posterior, fit: Fit) -> list[NullTest]:
    """Return the test that `own_over_cross_bias` is 1, where the fit has galaxies."""
    if (found := own_over_cross_bias(posterior, fit)) is None:
        return []
    ratio, error = found
    name = f"Clusters' bias from their own pairs over that from galaxies, {ratio:.2f} ± {error:.2f}"
    cure = "Raise [clustering_like] galaxy_r_min, and check the redshifts of both catalogues."
    return [NullTest(name, ((ratio - 1) / error) ** 2, 1, cure=cure, of_mask=False)]
