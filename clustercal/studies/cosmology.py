"""How the fit depends on the assumed cosmology: Baxter et al. (2016), section 8."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.parameters import COSMOLOGY_SECTION as SECTION
from clustercal.report.figures import GREY, colour, literal, panels
from clustercal.report.page import Finding, Item, Plot
from clustercal.report.tables import Table, signed, symbol, to_precision
from clustercal.studies import Outcome, Study, fits

# The middles of a cube's twelve edges. No quadratic term can leak into the slopes.
DESIGN = np.array([point for point in product((-1, 0, 1), repeat=3) if point.count(0) == 1])


@dataclass(frozen=True)
class Settings:
    """`step` is the fractional change in each cosmological parameter."""

    step: float = 0.1

    def __post_init__(self) -> None:
        if not 0.005 <= self.step <= 0.3:
            raise InputError("study.step is a fraction, and must be from 0.005 to 0.3.")


def _fiducial(study: Study) -> dict[str, float]:
    fixed = study.base.fixed
    amplitude = "sigma_8" if f"{SECTION}--sigma_8" in fixed else "a_s"
    names = ("omega_m", amplitude, "h0")
    if missing := [name for name in names if f"{SECTION}--{name}" not in fixed]:
        raise InputError(
            f"The cosmology study changes {', '.join(names)}, but the values file has no "
            f"{missing[0]}. Set the cosmology by those parameters."
        )
    return {name: fixed[f"{SECTION}--{name}"] for name in names}


def _plot(
    labels: list[str], axes_names: list[str], x: FloatArray, y: FloatArray, fit: FloatArray
) -> Plot:
    """Draw each fit against each fractional change, less the terms of the other two."""
    figure, axes = panels(3 * len(labels), 3, (2.6, 1.9), sharex=True, sharey="row")
    for (row, column), panel in zip(np.ndindex(len(labels), 3), axes, strict=True):
        slopes, change = fit[1:, row], x[:, column]
        ends = np.array([change.min(), change.max()])
        panel.plot(ends, fit[0, row] + slopes[column] * ends, color=GREY)
        panel.plot(0, fit[0, row], "*", ms=9, color="black")
        alone = y[:, row] - x @ slopes + slopes[column] * change
        panel.plot(change, alone, "o", ms=4, color=colour(0))
        panel.set_ylabel(literal(labels[row]) * (column == 0))
        panel.set_xlabel(f"δ{axes_names[column]}" * (row == len(labels) - 1))
    caption = (
        "Best fits against each fractional change, less the linear terms of the other two. The "
        "lines go through the fiducial fit (star), so curvature puts the others to one side."
    )
    return Plot("cosmology", caption, figure)


def run(study: Study) -> Outcome:
    """Fit at twelve cosmologies, and regress on the fractional changes (Eqs. 39 to 44)."""
    fiducial, labels = _fiducial(study), fits.labels(study.base)
    centre = fits.fit_part(study, "the pipeline's cosmology")
    changes = study.settings.step * DESIGN
    points = [
        dict(zip(fiducial, (list(fiducial.values()) * (1 + change)).tolist(), strict=True))
        for change in changes
    ]
    found = {}
    for number, point in enumerate(points, 1):
        name = f"cosmology {number} of {len(points)}"
        found[name] = fits.fit_part(
            study, name, values={f"{SECTION}.{k}": x for k, x in point.items()}
        )
    best = np.array([list(fit["best"].values()) for fit in found.values()])
    # Pinned to the fiducial fit, the line is exact where it will be used.
    origin = np.array(list(centre["best"].values()))
    slopes = np.linalg.lstsq(changes, best - origin)[0]
    residual = np.abs(best - origin - changes @ slopes).max(axis=0)

    axes = [symbol(f"{SECTION}--{name}") for name in fiducial]
    errors = list(centre["error"].values())
    relations = [
        [label, to_precision(x, error), *map(signed, slope), to_precision(worst, error)]
        for label, x, slope, worst, error in zip(
            labels.values(), origin, slopes.T, residual, errors, strict=True
        )
    ]
    rows = [
        [
            *(f"{x:.4g}" for x in point.values()),
            *map(to_precision, values, errors),
            f"{fit['chi2']:.1f}",
        ]
        for point, values, fit in zip(points, best, found.values(), strict=True)
    ]
    about = ", ".join(f"{axis} = {x:.4g}" for axis, x in zip(axes, fiducial.values(), strict=True))
    items: list[Item] = [
        *fits.edge_findings(found),
        Table(
            "slopes",
            f"Linear relations in the fractional changes δ about {about}.",
            ["", "Fiducial", *(f"× δ{axis}" for axis in axes), "Largest residual"],
            relations,
        ),
        _plot(list(labels.values()), axes, changes, best, np.vstack([origin, slopes])),
        Table("best_fits", "The best fits.", [*axes, *labels.values(), "χ²"], rows),
        Finding("All other cosmological parameters, omega_b among them, keep their values."),
    ]
    summary = {
        "slopes": {
            name: dict(zip(fiducial, slope, strict=True))
            for name, slope in zip(labels, slopes.T, strict=True)
        },
        "intercept": centre["best"],
        "largest_residual": dict(zip(labels, residual, strict=True)),
        "fiducial": fiducial,
        "fits": [point | fit["best"] for point, fit in zip(points, found.values(), strict=True)],
    }
    return summary, items
