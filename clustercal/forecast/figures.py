"""The panels that forecasts are drawn with."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import chdtri

from clustercal.arrays import FloatArray
from clustercal.forecast.analysis import Forecast
from clustercal.forecast.model import CountsModel
from clustercal.report.figures import save_figure

DARK_ENERGY = ("omega_de", "w")
LABELS = {"omega_de": r"$\Omega_\mathrm{DE}$", "w": "$w$"}
SCATTER_LABEL = r"$\sigma_{\ln M}$"


def dark_energy_rows(model: CountsModel) -> list[int]:
    """Return the places of Omega_DE and w among the free parameters."""
    return [model.free.index(name) for name in DARK_ENERGY]


def draw_ellipse(
    axes: Axes,
    model: CountsModel,
    fisher: FloatArray,
    shift: FloatArray | None = None,
    **style: str,
) -> FloatArray:
    """Draw the 68% region of Omega_DE and w about the shifted truth, and return its centre."""
    rows = dark_energy_rows(model)
    centre = np.array([model.truth[name] for name in DARK_ENERGY])
    if shift is not None:
        centre += shift[rows]
    root = np.linalg.cholesky(np.linalg.inv(fisher)[np.ix_(rows, rows)] * chdtri(2, 0.32))
    angle = np.linspace(0, 2 * np.pi, 200)
    x, y = centre[:, np.newaxis] + root @ [np.cos(angle), np.sin(angle)]
    axes.plot(x, y, scalex=True, scaley=True, data=None, **style)
    axes.set(xlabel=LABELS["omega_de"], ylabel=LABELS["w"])
    return centre


def draw_shift(axes: Axes, result: Forecast, shift: FloatArray) -> None:
    """Draw the right analysis beside the one that ignores assembly bias, as in Fig. 3."""
    model = result.model
    right = draw_ellipse(
        axes, model, result.fisher_fixed_r, color="C0", linestyle="--", label="r known"
    )
    wrong = draw_ellipse(
        axes, model, result.shift.fisher, shift, color="C1", label="r ignored, linear shift"
    )
    axes.plot(*right, "o", color="C0", markerfacecolor="none")
    axes.plot(*wrong, "o", color="C1")
    if result.fit.converged:
        fitted = right + result.fit.shift[dark_energy_rows(model)]
        axes.plot(*fitted, "x", color="black", label="r ignored, direct fit")
    axes.legend(frameon=False)


def save_survey_figure(result: Forecast, stem: Path) -> None:
    """Draw a survey's constraints on dark energy, if it leaves both parameters free."""
    if not set(DARK_ENERGY) <= set(result.model.free):
        return
    survey = result.model.survey
    figure = Figure(figsize=(5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    draw_shift(axes, result, result.shift.consistent)
    axes.set_title(f"{survey.name}\n68% regions, r = {survey.r:g}", parse_math=False)
    save_figure(figure, stem)
