"""What a report shows and checks of xi(R, pi): the core, wings and mask term of the best fit."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.ticker import FixedLocator, NullLocator

from clustercal.arrays import FloatArray, IntArray, midpoints
from clustercal.data.samples import FIDUCIAL_H0
from clustercal.errors import InputError
from clustercal.inference.posterior import Posterior
from clustercal.parameters import BOOST
from clustercal.report.figures import GREY, add_key, colour, panels
from clustercal.report.page import Finding, Numbers, Plot
from clustercal.report.results import Result
from clustercal.statistics.xi_rp_pi import Merging, SeparationRows, weighted_means

_TIDAL = "selection_bias--tidal"
# By the number of galaxies in a pair: the end of the figure's name, and words for its caption.
_KINDS_OF_ROW = (
    ("", "", "the mass"),
    ("_cross", "of clusters with galaxies ", "the mass"),
    ("_galaxies", "of galaxies ", "their bias"),
)


def line_of_sight_terms(result: Result) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the best fit's core, wings and mask term, in every row of xi(R, pi)."""
    posterior = result.posterior
    fitted = posterior.fitted_rows("line_of_sight")
    probe, (point, clusters) = posterior.model.part("line_of_sight"), posterior.at(result.fit.point)
    model = probe.predict(point, clusters)
    core = probe.predict(point._replace(values={**point.values, BOOST.key: 0.0}), clusters)
    # The mask's modes were marginalised over. This is their mean, given the residuals.
    residual = fitted.merge(posterior.data.require("line_of_sight").rows.xi - model)
    amplitudes = fitted.merge(fitted.mask_modes.T) @ np.linalg.solve(fitted.covariance, residual)
    return core, model - core, fitted.mask_modes @ amplitudes


def _stacking(rows: SeparationRows, used: IntArray) -> Merging:
    """Return the mean of the `used` rows in each bin of pi, weighted by their pairs."""
    order = used[np.argsort(rows.pi_min[used], kind="stable")]
    starts = np.unique(rows.pi_min[order], return_index=True)[1]
    return weighted_means(order, starts, 1 / rows.shot_variance)


def line_of_sight_plot(result: Result, number: int) -> list[Plot]:
    """Draw xi(R, pi) of clusters, of clusters with galaxies and of galaxies."""
    fitted, data = result.posterior.fitted_rows("line_of_sight"), result.posterior.data
    if not fitted:
        return []
    used, terms = fitted.merge.order, np.array(line_of_sight_terms(result))
    kind = data.require("line_of_sight").galaxy_ends[used]
    return [_profile_plot(result, number, used[kind == k], terms, k) for k in np.unique(kind)]


def _profile_plot(
    result: Result, number: int, used: IntArray, terms: FloatArray, kind: int
) -> Plot:
    """Draw xi against pi in up to three ranges of R, with the terms of the best fit."""
    data, shade = result.posterior.data, colour(number - 1)
    measured = data.require("line_of_sight")
    rows = measured.rows
    radii = np.unique(rows.r_min[used])
    groups = np.array_split(radii, min(3, len(radii)))
    figure, axes = panels(len(groups), 3, (3.1, 3.2), sharey=True)
    numbers: Numbers = {}
    has_wings = bool(terms[1][used].any())
    for group, panel in zip(groups, axes, strict=True):
        own = used[np.isin(rows.r_min[used], group)]
        stack = _stacking(rows, own)
        edges = np.append(np.unique(rows.pi_min[own]), rows.pi_max[own].max()) * FIDUCIAL_H0
        core, wings, mask = stack(terms)
        panel.axhline(0, color=GREY, linewidth=0.5)
        panel.stairs(core, edges, fill=True, color=GREY, alpha=0.3, label="core: bias")
        style: dict[str, Any] = {"fill": True, "color": shade, "alpha": 0.4}
        if has_wings:
            panel.stairs(core + wings, edges, baseline=core, label="wings: selection", **style)
        panel.stairs(mask, edges, baseline=None, color="#b3261e", ls="--", label="mask term")
        total = core + wings + mask
        panel.stairs(total, edges, baseline=None, color=shade, lw=1.5, label="best fit")
        middles, error = midpoints(edges), np.sqrt(np.diag(stack.covariance(measured)))
        panel.errorbar(middles, stack(rows.xi), error, fmt="o", ms=3, lw=1, c="black", label="data")
        low, high = group[0] * FIDUCIAL_H0, rows.r_max[own].max() * FIDUCIAL_H0
        panel.set_title(f"{low:.3g} ≤ R < {high:.3g} Mpc/h", fontsize="medium")
        panel.set(xlabel="π [Mpc/h]", xlim=(0, edges[-1]))
        numbers[f"R = {low:.3g} to {high:.3g} Mpc/h"] = {
            "pi_min_mpc_h": edges[:-1],
            "pi_max_mpc_h": edges[1:],
            "xi": stack(rows.xi),
            "error": error,
            "core": core,
            "wings": wings,
            "mask": mask,
        }
    axes[0].set_yscale("asinh", linear_width=0.1)
    axes[0].yaxis.set_major_locator(FixedLocator([-1, -0.3, -0.1, 0, 0.1, 0.3, 1, 3, 10, 30]))
    axes[0].yaxis.set_major_formatter(lambda value, _: f"{value:g}".replace("-", "−"))
    axes[0].yaxis.set_minor_locator(NullLocator())
    add_key(figure)
    suffix, whose, bias_gives = _KINDS_OF_ROW[kind]
    axes[0].set_ylabel(f"ξ(R, π) {whose}".strip())
    meaning = f"The core gives {bias_gives}"
    meaning += ", and the wings the boost from selection" * has_wings
    caption = (
        f"The correlation {whose}along the line of sight, averaged over all pairs of samples, and "
        f"the best fit of {result.label}. {meaning}; an error in the mask persists at every π. "
        "The errors are correlated, and the scale turns logarithmic above 0.1."
    )
    return Plot(f"line_of_sight{suffix}", caption, figure, numbers)


def findings(result: Result) -> list[Finding]:
    """Find a fit of optical clusters that holds the tidal term fixed."""
    data = result.posterior.data
    if not (result.relation and data.proxy.is_optical and result.holds_fixed(_TIDAL)):
        return []
    text = (
        "This fit holds the tidal term of selection fixed. Without it, N-body clusters with "
        "spectra come out 0.2 low in ln M. The pipelines of a new `clustercal init` fit it."
    )
    has_spectra = data.require("line_of_sight").redshifts.spectra > 0
    return [Finding(text, "failure" if has_spectra else "caution")]


def separation_cuts(posterior: Posterior) -> dict[str, Callable[[], dict[str, Any]]]:
    """Offer fits without the bin at each limit that an option sets."""
    rows = posterior.data.require("line_of_sight").rows
    fitted = posterior.fitted_rows("line_of_sight").merge.order

    def without(option: str, edge: int) -> dict[str, Any]:
        if len(edges := np.unique(getattr(rows, option)[fitted])) < 2:
            raise InputError("The fit has only one such bin.")
        key = f"{posterior.section('clustering_like')}.{option}"
        return {"options": {key: edges[edge] * FIDUCIAL_H0}}

    return {
        "smallest R": partial(without, "r_min", 1),
        "largest R": partial(without, "r_max", -2),
        "largest π": partial(without, "pi_max", -2),
    }
