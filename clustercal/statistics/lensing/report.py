"""What a report shows and checks of lensing masses and of stacked profiles."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scipy.interpolate import CubicSpline

from clustercal.arrays import FloatArray
from clustercal.inference.posterior import Posterior
from clustercal.parts import Point
from clustercal.report.data_figures import (
    against_richness,
    draw_rows,
    fitted_vectors,
    over_residuals,
    series_style,
)
from clustercal.report.figures import GREY, add_key, colour, key_entry, literal, log_x, log_y
from clustercal.report.mass_figures import MassPoints, mean_richness_and_z
from clustercal.report.page import Finding, Plot
from clustercal.report.results import BOOST, Result
from clustercal.report.tables import interval
from clustercal.report.verdict import NullTest
from clustercal.statistics.lensing import Profiles, ShearChecks

_OWN_BOOST = "lensing--own_boost"


def profile_masses(result: Result, batch: Point | None, pivot_z: float) -> list[MassPoints]:
    """Return each stack's mass, and the range in which its own chi-squared is within 1 of that."""
    if batch is None:
        return []
    model = result.posterior.model
    probe = model.part("profiles")
    stacks = np.unique(probe.rows.stack[probe.kept])
    richness, z = mean_richness_and_z([probe.rows.stacks[each].nodes for each in stacks])
    residual = probe.rows.delta_sigma - model.predict(batch, "profiles")
    ln_mass, found = model.masses(batch, richness, pivot_z).ln_mass[:, 0], []
    for stack, masses in zip(stacks, ln_mass.T, strict=True):
        own = probe.kept & (probe.rows.stack == stack)
        weighted = np.linalg.solve(probe.covariance[np.ix_(own, own)], residual[:, own].T).T
        fine = np.linspace(masses[0], masses[-1], 2000)
        chi2 = CubicSpline(masses, np.vecdot(residual[:, own], weighted))(fine)
        fine[[0, -1]] = -np.inf, np.inf
        allowed = fine[chi2 < chi2.min() + 1]
        found.append([allowed[0], fine[chi2.argmin()], allowed[-1]])
    z_ranges = np.array([probe.rows.stacks[each].z_range for each in stacks])
    return [MassPoints("lensing", richness, z, z_ranges, np.transpose(found))]


def bin_centres(result: Result, ranges: FloatArray) -> FloatArray:
    """Return the mean richness of the samples with each range or, lacking any, a typical one.

    That is the mean for dN / d richness falling as the fourth power, as redMaPPer's nearly does.
    """
    samples = result.posterior.data.samples
    means = mean_richness_and_z([each.nodes for each in samples])[0]
    edges = np.array([each.richness_range for each in samples])
    same = np.isclose(ranges[:, np.newaxis], edges, rtol=0.01).all(axis=-1)
    # The mean richness within each range, if dN / d richness falls as richness^-4.
    typical = 1.5 * np.diff(ranges**-2.0)[:, 0] / np.diff(ranges**-3.0)[:, 0]
    return np.where(same.any(1), same @ means / np.maximum(same.sum(1), 1), typical)


def table_citations(_posterior: Posterior) -> list[str]:
    """Point to whoever measured the masses."""
    return ["The lensing masses: the source named in their table"]


def table_masses(result: Result, _batch: Point | None, pivot_z: float) -> list[MassPoints]:
    """Return the fitted relation, plus the residual of each measured mass."""
    posterior = result.posterior
    table = posterior.data.require("lensing_masses")
    richness = bin_centres(result, table.richness_ranges)
    fitted = posterior.model.masses(posterior.at(result.centre)[0], richness, pivot_z).ln_mass[0]
    excess = table.log10_mass - posterior.predict(result.centre, "lensing")
    levels = excess + np.outer([-1, 0, 1], np.sqrt(np.diag(table.covariance)))
    ln_mass = fitted + np.log(10) * levels
    return [MassPoints("lensing", richness, table.z_ranges.mean(1), table.z_ranges, ln_mass)]


def masses_plot(result: Result, _number: int) -> list[Plot]:
    """Draw the mean masses against richness."""
    table, logs = result.posterior.data.require("lensing_masses"), fitted_vectors(result, "lensing")
    x, mass = bin_centres(result, table.richness_ranges), 10 ** (logs["data"] - 14)
    rows = logs | {"data": mass, "model": 10 ** (logs["model"] - 14)}
    rows["error"] = np.log(10) * logs["error"] * mass
    figure = against_richness(result, x, table.z_ranges, rows, "⟨M200m⟩  [10¹⁴ M☉/h]")
    where = {"richness": x, "z_min": table.z_ranges[:, 0], "z_max": table.z_ranges[:, 1]}
    where |= dict(zip(("richness_min", "richness_max"), table.richness_ranges.T, strict=True))
    caption = (
        "Mean masses from weak lensing, and the best fit, in the cosmology that the "
        "lensing assumed. The errors are correlated. Each point is at its bin's typical richness."
    )
    return [Plot("lensing_masses", caption, figure, {"log10(M200m h / Msun)": where | logs})]


def profiles_plot(result: Result, _number: int) -> list[Plot]:
    """Draw DeltaSigma against radius, a panel for each slice of redshift."""
    probe, fitted = result.posterior.model.part("profiles"), fitted_vectors(result, "profiles")
    profiles, proxy = probe.rows, result.posterior.data.proxy
    radius = np.sqrt(profiles.r_min * profiles.r_max)[probe.kept]
    stacks = [profiles.stacks[each] for each in profiles.stack[probe.kept]]
    z_ranges = np.array([each.z_range for each in stacks])
    bins = np.array([each.richness_range for each in stacks])
    slices = np.unique(z_ranges, axis=0)
    figure, upper, lower = over_residuals(fitted, len(slices))
    for ends, top, bottom in zip(slices, upper, lower, strict=True):
        for index, edges in enumerate(np.unique(bins, axis=0)):
            own = (z_ranges == ends).all(1) & (bins == edges).all(1)
            label = literal(interval(edges, proxy.symbol))
            nudged = radius * (1 + 0.02 * index)
            draw_rows(top, bottom, nudged, fitted, own, index, label, line=True)
        top.set_title(interval(ends, "z"), fontsize="medium")
        bottom.set_xlabel(f"R [{'comoving' if profiles.comoving else 'physical'} Mpc]")
    log_x(lower[0], radius.min() / 1.3, radius.max() * 1.3)
    upper[0].set_ylim(fitted["model"].min() / 3, fitted["model"].max() * 2)
    log_y(upper[0])
    upper[0].set_ylabel("ΔΣ  [M☉ / pc²]")
    add_key(figure, key_entry("best fit"))
    where = {"r_mpc": radius, "z_min": z_ranges[:, 0], "richness_min": bins[:, 0]}
    caption = (
        "The stacked lensing profiles in the fit, as measured, and the best fit (lines), which "
        "includes their dilution by cluster members. The errors are correlated."
    )
    checks = profiles.checks
    plot = Plot("lensing_profiles", caption, figure, {"DeltaSigma, Msun / pc^2": where | fitted})
    return [plot, _checks_plot(profiles, checks, proxy.symbol)] if checks else [plot]


def _checks_plot(profiles: Profiles, checks: ShearChecks, observable: str) -> Plot:
    """Draw the two signals that should be zero, over their errors, and the boost factors."""
    figure = Figure(figsize=(9.6, 3.0), layout="constrained")
    cross, randoms, boost = figure.subplots(1, 3, sharex=True)
    radius = np.sqrt(profiles.r_min * profiles.r_max)
    bins = sorted({stack.richness_range for stack in profiles.stacks})
    slices = sorted({stack.z_range for stack in profiles.stacks})
    for number, stack in enumerate(profiles.stacks):
        own, style = profiles.stack == number, series_style(slices.index(stack.z_range))
        style |= {"color": colour(bins.index(stack.richness_range)), "lw": 0.6}
        cross.plot(radius[own], (checks.cross / checks.cross_error)[own], **style)
        ratio = checks.about_randoms / checks.about_randoms_error
        randoms.plot(radius[own], ratio[own], **style)
        if factors := stack.boost:
            error = np.sqrt(np.diag(factors.covariance))
            boost.errorbar(factors.radius * 1.02**number, factors.value, error, **style)
    labels = ("cross component / σ", "ΔΣ about random points / σ", "boost factor")
    for panel, label, null in zip((cross, randoms, boost), labels, (0, 0, 1), strict=True):
        panel.axhline(null, color=GREY, lw=0.8, zorder=0)
        panel.set(xlabel="R [physical Mpc]", ylabel=label)
    log_x(cross, radius.min() / 1.3, radius.max() * 1.3)
    names = [literal(interval(each, observable)) for each in bins]
    key: list[Any] = [Patch(color=colour(k), label=name) for k, name in enumerate(names)]
    for k, ends in enumerate(slices):
        key.append(key_entry(interval(ends, "z"), **series_style(k) | {"color": GREY}))
    add_key(figure, *key)
    caption = (
        "Checks of the stacked shears. Lensing gives no cross component. The signal about random "
        "points has been subtracted. A boost factor above 1 shows members among the sources."
    )
    rows = {"stack": profiles.stack + 1, "r_mpc": radius} | vars(checks)
    return Plot("lensing_checks", caption, figure, {"DeltaSigma, Msun / pc^2": rows})


def shear_tests(result: Result) -> list[NullTest]:
    """Test the cross component. The signal about randoms is subtracted, so it only informs."""
    data, is_fitted = result.posterior.data, "profiles" in result.posterior.likelihoods
    if not (checks := data.profiles and data.profiles.checks):
        return []
    cross = float(np.sum((checks.cross / checks.cross_error) ** 2))
    randoms = float(np.sum((checks.about_randoms / checks.about_randoms_error) ** 2))
    rows, cure = len(checks.cross), "Check the shapes for a rotation, or for the PSF's residuals."
    return [
        NullTest(
            "The lensing stacks' cross component", cross, rows, is_fitted, cure, of_mask=False
        ),
        NullTest("ΔΣ about random points, which is subtracted", randoms, rows, decisive=False),
    ]


def profile_findings(result: Result) -> list[Finding]:
    """Fail a fit of optical clusters in which only the two-halo term is boosted."""
    if BOOST in result.priors and not result.reproduces and result.holds_fixed(_OWN_BOOST):
        text = (
            "This fit does not let selection boost the halos' own profiles. Without that, N-body "
            "clusters come out 0.15 high in ln M. The pipelines of a new `clustercal init` do."
        )
        return [Finding(text, "failure")]
    return []
