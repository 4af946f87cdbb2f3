"""How the fit depends on the assumed cosmology: Baxter et al. (2016), section 8."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.parameters import COSMOLOGY_SECTION as SECTION
from clustercal.report.figures import GREY, add_key, colour, literal, panels
from clustercal.report.page import Finding, Item, Plot
from clustercal.report.tables import Table, signed, symbol, to_precision
from clustercal.studies import Outcome, Study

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
    labels: list[str], names: list[str], x: FloatArray, y: FloatArray, fit: FloatArray
) -> Plot:
    """Draw each fit against each fractional change, less the terms of the other two.

    `x` has those changes in the parameters `names`, and `y` the best value of each of `labels`. The
    rows of `fit` are their fiducial values, and then their three slopes.
    """
    figure, axes = panels(3 * len(labels), 3, (2.6, 1.9), sharex=True, sharey="row")
    numbers = {}
    for (row, column), panel in zip(np.ndindex(len(labels), 3), axes, strict=True):
        label, change, slope = labels[row], x[:, column], fit[1 + column, row]
        alone = y[:, row] - x @ fit[1:, row] + slope * change
        panel.plot(change, fit[0, row] + slope * change, color=GREY, label="linear relation")
        panel.plot(0, fit[0, row], "*", ms=12, color="black", label="fiducial fit")
        panel.plot(change, alone, "o", ms=4, color=colour(0), label="other cosmologies")
        panel.set(xlabel=f"fractional change in {names[column]}", ylabel=literal(label))
        panel.label_outer()
        numbers[f"{label} against {names[column]}"] = {"change": change, "best": alone}
    add_key(figure)
    caption = (
        "Best fits against each fractional change, less the linear terms of the other two. The "
        "lines go through the fiducial fit (star), so curvature puts the others to one side."
    )
    return Plot("cosmology", caption, figure, numbers)


def run(study: Study) -> Outcome:
    """Fit at twelve cosmologies, and regress on the fractional changes (Eqs. 39 to 44)."""
    fiducial, labels = _fiducial(study), study.labels
    centre = study.fit("the pipeline's cosmology")
    changes = study.settings.step * DESIGN
    values = np.array(list(fiducial.values())) * (1 + changes)
    points, found = [dict(zip(fiducial, row, strict=True)) for row in values.tolist()], {}
    for number, point in enumerate(points, 1):
        name = f"cosmology {number} of {len(points)}"
        found[name] = study.fit(name, values={f"{SECTION}.{k}": x for k, x in point.items()})
    study.check_edges(found)
    best = np.array([list(fit["best"].values()) for fit in found.values()])
    # Pinned to the fiducial fit, the line is exact where it will be used.
    origin = np.array(list(centre["best"].values()))
    slopes = np.linalg.lstsq(changes, best - origin)[0]
    residual = np.abs(best - origin - changes @ slopes).max(axis=0)

    axes = [symbol(f"{SECTION}--{name}") for name in fiducial]
    errors = list(centre["error"].values())
    relations, rows, by_target = [], [], {}
    for k, (name, label) in enumerate(labels.items()):
        usual, worst = (to_precision(x[k], errors[k]) for x in (origin, residual))
        relations.append([label, usual, *map(signed, slopes[:, k]), worst])
        by_target[name] = dict(zip(fiducial, slopes[:, k], strict=True))
    for cosmology, fit in zip(values, found.values(), strict=True):
        cells = map(to_precision, fit["best"].values(), errors)
        rows.append([*(f"{x:.4g}" for x in cosmology), *cells, f"{fit['chi2']:.1f}"])
    about = ", ".join(f"{axis} = {x:.4g}" for axis, x in zip(axes, fiducial.values(), strict=True))
    caption = f"Linear relations in the fractional changes δ about {about}."
    header = ["", "Fiducial", *(f"× δ{axis}" for axis in axes), "Largest residual"]
    items: list[Item] = [
        Table("slopes", caption, header, relations),
        _plot(list(labels.values()), axes, changes, best, np.vstack([origin, slopes])),
        Table("best_fits", "The best fits.", [*axes, *labels.values(), "χ²"], rows),
        Finding("All other cosmological parameters, omega_b among them, keep their values."),
    ]
    summary = {
        "slopes": by_target,
        "intercept": centre["best"],
        "largest_residual": dict(zip(labels, residual, strict=True)),
        "fiducial": fiducial,
        "fits": [point | fit["best"] for point, fit in zip(points, found.values(), strict=True)],
    }
    return summary, items
