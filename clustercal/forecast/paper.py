"""Figures of forecasts, and the counterparts of those in Wu, Rozo & Wechsler (2008)."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scipy.special import chdtri, ndtri

from clustercal.arrays import FloatArray
from clustercal.cosmology.prior_box import progress
from clustercal.files import Outputs, write_text
from clustercal.forecast import fisher
from clustercal.forecast.model import LN_MASS, CountsModel, camb_spectra
from clustercal.forecast.settings import read_forecast
from clustercal.halos.bias import sheth01_bias
from clustercal.halos.variance import log_collapse_mass
from clustercal.optimise import marginal_errors
from clustercal.report.figures import add_key, key_entry, save_figure
from clustercal.selection.boost import wechsler06_secondary_bias

# --------------------------------------------------------------------------------------------------
# The panels that forecasts are drawn with.

DARK_ENERGY = ("omega_de", "w")
LABELS = {"omega_de": r"$\Omega_\mathrm{DE}$", "w": "$w$"}
SCATTER_LABEL = r"$\sigma_{\ln M}$"


def dark_energy_rows(model: CountsModel) -> list[int]:
    """Return the places of Omega_DE and w among the free parameters."""
    return [model.free.index(name) for name in DARK_ENERGY]


def dark_energy_at(model: CountsModel, shift: FloatArray | float = 0.0) -> FloatArray:
    """Return Omega_DE and w, with a shift added to the true values of the free parameters."""
    return np.add([model.truth[name] for name in model.free], shift)[dark_energy_rows(model)]


def draw_ellipse(
    axes: Axes, model: CountsModel, matrix: FloatArray, centre: FloatArray, **style: Any
) -> None:
    """Draw the 68% region of Omega_DE and w that a Fisher matrix gives."""
    rows = dark_energy_rows(model)
    root = np.linalg.cholesky(np.linalg.inv(matrix)[np.ix_(rows, rows)] * chdtri(2, 0.32))
    angle = np.linspace(0, 2 * np.pi, 200)
    x, y = centre[:, np.newaxis] + root @ [np.cos(angle), np.sin(angle)]
    axes.plot(x, y, **style)
    axes.set(xlabel=LABELS["omega_de"], ylabel=LABELS["w"])


def draw_shift(axes: Axes, result: fisher.Forecast, shift: FloatArray) -> None:
    """Draw the right analysis beside the one that ignores assembly bias, as in Fig. 3."""
    model = result.model
    right, wrong = dark_energy_at(model), dark_energy_at(model, shift)
    draw_ellipse(axes, model, result.fisher_fixed_r, right, color="C0", ls="--", label="r known")
    draw_ellipse(axes, model, result.shift.fisher, wrong, color="C1", label="r ignored")
    axes.plot(*right, "o", color="C0", markerfacecolor="none", label="truth")
    axes.plot(*wrong, "o", color="C1", label="linear shift")
    if result.fit.converged:
        axes.plot(*dark_energy_at(model, result.fit.shift), "kx", label="direct fit")


def save_survey_figure(result: fisher.Forecast, stem: Path) -> None:
    """Draw a survey's constraints on dark energy, if it leaves both parameters free."""
    if not set(DARK_ENERGY) <= set(result.model.free):
        return
    survey = result.model.survey
    figure = Figure(figsize=(5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    draw_shift(axes, result, result.shift.consistent)
    axes.set_title(f"{survey.name}\n68% regions, r = {survey.r:g}", parse_math=False)
    add_key(figure)
    save_figure(figure, stem)


# --------------------------------------------------------------------------------------------------
# The counterparts of Figs. 1-5 and Table 3 of Wu, Rozo & Wechsler (2008).
#
# Shifts here are those of Eq. 18 as printed, so that they can be laid beside the paper's.

TABLE_3_PARAMETERS = ("omega_de", "w", "ln_m_bias", "var_ln_m")
# The errors of those parameters with r fixed; then with r free, followed by that of r.
TABLE_3 = {
    "SDSS": (0.066, 0.240, 0.411, 0.086, 0.074, 0.251, 0.460, 0.108, 0.294),
    "DES": (0.006, 0.045, 0.051, 0.022, 0.006, 0.047, 0.053, 0.025, 0.125),
    "SPT": (0.010, 0.076, 0.104, 0.028, 0.025, 0.177, 0.355, 0.149, 1.300),
    "SPT5": (0.009, 0.061, 0.079, 0.017, 0.010, 0.062, 0.087, 0.027, 0.357),
}
# The scatter and r of each panel, and the published shifts of Omega_DE and w over their errors.
FIGURE_3 = {(0.1, -0.5): (0.22, 0.23), (0.25, -1.0): (1.14, 1.2)}


def _model(
    survey: str, cosmology: str = "WMAP3", scatter: float | None = None, r: float | None = None
) -> CountsModel:
    return CountsModel(*read_forecast(survey, cosmology, scatter, r))


def table_3_row(survey: str) -> FloatArray:
    """Return our errors, in the order of `TABLE_3`."""
    model = _model(survey)
    matrix = fisher.fisher_with_assembly_bias(model)
    rows = [model.free.index(name) for name in TABLE_3_PARAMETERS]
    return np.append(marginal_errors(matrix[:-1, :-1])[rows], marginal_errors(matrix)[[*rows, -1]])


def table_3() -> str:
    """Return our errors above the published ones, as a Markdown table."""
    names = [f"{name} (r {state})" for state in ("fixed", "free") for name in TABLE_3_PARAMETERS]
    rows = [["survey", "", *names, "r"], ["---"] * (3 + len(names))]
    for survey, published in TABLE_3.items():
        rows.append([survey, "ours", *(f"{error:.3f}" for error in table_3_row(survey))])
        rows.append(["", "paper", *(f"{error:.3f}" for error in published)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _threshold_bias(thresholds: FloatArray, **changes: float) -> FloatArray:
    """Return the mean bias above each log10(M_obs h / Msun) today, for a scatter of 0.5."""
    survey, fiducial = read_forecast("DES")
    edges = np.append(np.log(10) * thresholds, np.inf)
    model = CountsModel(replace(survey, z_edges=np.array([0, 0.01]), ln_edges=edges), fiducial)
    cells = model.cells(model.truth | changes)
    counts, bias = cells.counts[0, ::-1], cells.bias[0, ::-1]
    return (np.cumsum(counts * bias) / np.cumsum(counts))[::-1]


def figure_1() -> Figure:
    """Draw the bias of each quartile of concentration, and how it mimics dark energy."""
    figure = Figure(figsize=(10, 5), layout="constrained")
    (halos, above), (halo_ratio, above_ratio) = figure.subplots(
        2, 2, sharex="col", height_ratios=(3, 1)
    )
    wmap3 = read_forecast("DES")[1]
    sigma = np.exp(camb_spectra(wmap3)["ln_sigma"][0])
    log_mass = (LN_MASS + np.log(wmap3.h0)) / np.log(10)
    shown = (log_mass > 12) & (log_mass < 15.3)
    ratio = np.exp(LN_MASS - log_collapse_mass(LN_MASS, sigma))[shown]
    log_mass, mean = log_mass[shown], sheth01_bias(sigma[shown])
    halos.plot(log_mass, mean, "k", label="all halos, in WMAP3")
    quartiles = ndtri((np.arange(2000) + 0.5) / 2000).reshape(4, -1, 1)
    styles = ("C3:", "C1:", "C2--", "C0--")
    for number, (c, style) in enumerate(zip(quartiles, styles, strict=True), 1):
        relative = wechsler06_secondary_bias(c, ratio).mean(axis=0)
        halos.plot(log_mass, mean * relative, style, label=f"quartile {number} of concentration")
        halo_ratio.plot(log_mass, relative - 1, style)

    thresholds = np.linspace(13, 15, 21)
    fiducial = _threshold_bias(thresholds, r=0.0)
    for bias, style, label in (
        (fiducial, "k", "all halos, in WMAP3"),
        (_threshold_bias(thresholds, r=-1.0), "C4-.", f"r = -1, {SCATTER_LABEL} = 0.5"),
        (_threshold_bias(thresholds, r=0.0, omega_de=0.9), "C5", f"{LABELS['omega_de']} = 0.9"),
    ):
        above.plot(thresholds, bias, style, label=label)
        above_ratio.plot(thresholds, bias / fiducial - 1, style)
    halos.set(ylabel="halo bias at z = 0")
    above.set(ylabel="mean bias above the threshold")
    halo_ratio.axhline(0, color="black")
    halo_ratio.set(xlabel=r"$\log_{10}(M h / M_\odot)$", ylabel="change")
    above_ratio.set(xlabel=r"$\log_{10}(M_\mathrm{th} h / M_\odot)$", ylabel="change")
    add_key(figure)
    return figure


def figure_2() -> Figure:
    """Draw SPT's constraints where assembly bias is modelled and r is known."""
    figure = Figure(figsize=(5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for r, style in ((0.0, "-"), (1.0, ":"), (-1.0, "--")):
        model = _model("SPT", r=r)
        matrix = fisher.fisher_with_assembly_bias(model)[:-1, :-1]
        draw_ellipse(axes, model, matrix, dark_energy_at(model), ls=style, label=f"r = {r:g}")
    axes.set_title(f"SPT in WMAP3, {SCATTER_LABEL} = 0.2: 68% regions")
    add_key(figure)
    return figure


def figure_3() -> Figure:
    """Draw SPT's shifts for a moderate and an extreme case."""
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, ((scatter, r), published) in zip(panels, FIGURE_3.items(), strict=True):
        result = fisher.forecast(_model("SPT", scatter=scatter, r=r))
        draw_shift(axes, result, result.shift.printed)
        ours = (result.shift.printed / result.shift.errors)[dark_energy_rows(result.model)]
        axes.set_title(
            f"SPT, {SCATTER_LABEL} = {scatter:g}, r = {r:g}\nshifts of {ours[0]:.2f} and "
            f"{ours[1]:.2f} sigma (paper: {published[0]:g} and {published[1]:g})"
        )
    add_key(figure)
    return figure


def shift_map(survey: str, scatters: FloatArray, correlations: FloatArray) -> FloatArray:
    """Return the shifts of Omega_DE and w over their errors, and the shifted variance of ln M_obs.

    The result is indexed [quantity, r, scatter].
    """
    result = np.empty((3, len(correlations), len(scatters)))
    for column, scatter in enumerate(scatters):
        model = _model(survey, scatter=scatter)
        standard = fisher.standard_analysis(model)
        for row, r in enumerate(correlations):
            shift = fisher.assembly_bias_shift(standard, r)
            result[:2, row, column] = (shift.printed / shift.errors)[dark_energy_rows(model)]
            result[2, row, column] = scatter**2 + shift.printed[model.free.index("var_ln_m")]
    return result


def figure_4() -> Figure:
    """Draw the shifts over the plane of scatter and r."""
    figure = Figure(figsize=(9, 10.5), layout="constrained")
    panels = figure.subplots(3, 2, sharex=True, sharey=True)
    plane = np.linspace(0.05, 1, 20), np.linspace(-1, 1, 41)  # scatter and r
    levels = [0, 0.25, 0.5, 1, 2, 3, 5]
    for row, name in zip(panels, ("SDSS", "DES", "SPT"), strict=True):
        *shifts, variance = shift_map(name, *plane)
        survey = read_forecast(name)[0]
        fiducial = survey.values["var_ln_m"] ** 0.5, survey.r
        for axes, shift, parameter in zip(row, shifts, DARK_ENERGY, strict=True):
            filled = axes.contourf(*plane, np.abs(shift), levels, cmap="Oranges", extend="max")
            axes.contour(*plane, shift, [-1, 1], colors="black", linestyles="solid")
            axes.contourf(*plane, variance, [-np.inf, 0], colors="none", hatches=["//"])
            axes.plot(*fiducial, "C0*", markersize=14, label="the survey's own values")
            axes.set(title=f"{name}: {LABELS[parameter]}", xlabel=SCATTER_LABEL, ylabel="r")
            axes.label_outer()
    figure.colorbar(filled, ax=panels, label="|shift| / error", shrink=0.6)
    hatched = "the linear shift implies a negative variance, which no fit can reach"
    add_key(figure, key_entry("one sigma"), Patch(fill=False, hatch="//", label=hatched))
    return figure


def figure_5() -> Figure:
    """Draw each survey's shifts in the two cosmologies."""
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    axes = figure.subplots()
    surveys = ("SDSS", "DES", "SPT", "LSST")
    for cosmology, fill, offset in (("WMAP1", "full", -0.12), ("WMAP3", "none", 0.12)):
        shifts = []
        for model in (_model(survey, cosmology) for survey in surveys):
            shift = fisher.assembly_bias_shift(fisher.standard_analysis(model), model.survey.r)
            shifts.append(np.abs(shift.printed / shift.errors)[dark_energy_rows(model)])
        for column, (name, style) in enumerate(zip(DARK_ENERGY, ("C0o", "C1s"), strict=True)):
            label, values = f"{LABELS[name]}, {cosmology}", np.array(shifts)[:, column]
            axes.plot(np.arange(4) + offset, values, style, fillstyle=fill, label=label)
    axes.axhline(1, color="grey", linestyle=":")
    axes.set_xticks(range(4), surveys)
    axes.set(ylabel="|shift| / error", ylim=(0, None))
    add_key(figure)
    return figure


def write_paper(folder: Path) -> str:
    """Write the table and the figures, and return the text to print."""
    table, figures = table_3(), (figure_1, figure_2, figure_3, figure_4, figure_5)
    with Outputs(folder, "forecast", "choose another folder", label="paper").writing() as new:
        write_text(new / "table_3.md", table)
        for draw in progress(figures, "Figures"):
            save_figure(draw(), new / draw.__name__)
    return (
        f"{table}\nWrote table_3.md and figure_1 to figure_5 (PNG and PDF) to {folder}\n"
        "Their shifts are those of Eq. 18 as printed; --survey gives the consistent ones.\n"
    )
