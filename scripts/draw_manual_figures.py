"""Draw the manual's figures of the model, at the default cosmology and z = 0.25."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from clustercal import Model, read_datavector
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.halos import profiles
from clustercal.halos.bias import tinker10_bias
from clustercal.halos.mass_function import mass_function, tinker08_multiplicity
from clustercal.halos.variance import mass_variance
from clustercal.statistics.xi_rp_pi import SeparationRows

ROOT = Path(__file__).resolve().parents[1]
Z = 0.25
UNIVERSE = stored_universe(Cosmology(), 0.5)
MASS_LABEL = r"halo mass $M_{200m}$ [$M_\odot$]"


def halos() -> Figure:
    """Draw the mass function and the halo bias."""
    mass, variance = np.geomspace(2e13, 2e15, 80), mass_variance(UNIVERSE)
    sigma, slope = variance.sigma(np.log(mass), Z), variance.slope(np.log(mass), Z)
    multiplicity = tinker08_multiplicity(sigma, Z)
    number = mass_function(multiplicity, np.log(mass), slope, UNIVERSE.mean_density)
    figure = Figure((8, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.loglog(mass, number)
    left.set(title="Heavier halos are rarer", ylabel=r"$dn / d\ln M$ [Mpc$^{-3}$]")
    right.semilogx(mass, tinker10_bias(sigma))
    right.set(title="Heavier halos cluster more", ylabel="halo bias $b$", ylim=0)
    for axes in (left, right):
        axes.set_xlabel(MASS_LABEL)
        axes.grid(alpha=0.3)
    return figure


def _narrow_bins(pi_edges: np.ndarray, share_with_spectra: float) -> Model:
    """Return the model of one SDSS sample at R = 6 to 10 Mpc/h, in these bins of pi in Mpc/h."""
    data, h, ones = read_datavector(ROOT / "data/sdss_dr8.fits"), UNIVERSE.h0, pi_edges[1:] ** 0
    measured, sample = data.require("line_of_sight"), np.full(len(ones), 4)
    edges = (6 * ones / h, 10 * ones / h, pi_edges[:-1] / h, pi_edges[1:] / h)
    rows = SeparationRows(sample, sample, *edges, *[ones] * 4)
    shares = np.full(len(data.samples), share_with_spectra)
    redshifts = replace(measured.redshifts, spec_fraction=shares)
    narrow = replace(measured, rows=rows, redshifts=redshifts, factors=None)
    return Model(replace(data, line_of_sight=narrow))


def selection() -> Figure:
    """Draw what the mass, the boost, the tidal term and photo-z errors each do to xi(R, pi)."""
    edges = np.arange(0.0, 204.0, 7.0)
    pi, exact, photometric = edges[1:] - 3.5, _narrow_bins(edges, 1.0), _narrow_bins(edges, 0.0)
    changes = {
        "Twice the mass: a higher core": (exact, {"mass_richness.ln_a": 33.4 + np.log(2)}),
        "boost = 0.3: wings": (exact, {"selection_bias.boost": 0.3}),
        "tidal = −0.7: a longer core": (exact, {"selection_bias.tidal": -0.7}),
        "SDSS's photo-z errors: a smeared core": (photometric, {}),
    }
    plain = {"mass_richness.ln_a": 33.4}
    figure = Figure((8, 5), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for axes, (title, (model, change)) in zip(panels.flat, changes.items(), strict=True):
        axes.plot(pi, exact.predict(plain, "line_of_sight"), "--", c="0.4", label="plain halos")
        axes.plot(pi, model.predict(plain | change, "line_of_sight"), label="with the change")
        axes.axhline(0, c="k", lw=0.5)
        axes.set(title=title, ylim=(-0.05, 12))
        axes.set_yscale("asinh", linear_width=0.1)
        ticks = [0, 0.1, 0.3, 1, 3, 10]
        axes.set_yticks(ticks, list(map(str, ticks)))
        axes.minorticks_off()
    panels[0, 0].legend()
    figure.supxlabel("separation along the line of sight, π [Mpc/h]")
    figure.supylabel("ξ(R, π) at R = 6 to 10 Mpc/h")
    return figure


def lensing() -> Figure:
    """Draw one halo's lensing profile, with the matter around it and with wrong centres."""
    mass, r, radii = np.array(3e14), profiles.RADII, np.geomspace(0.1, 40, 100)
    density, bias = UNIVERSE.mean_density, tinker10_bias(mass_variance(UNIVERSE).sigma(33.3, Z))
    concentration = profiles.duffy08_concentration(mass * UNIVERSE.h0, Z)
    xi_matter = profiles.matter_correlation(UNIVERSE, np.array([Z]), r[np.newaxis])[0] / r**2
    alone = profiles.nfw_density(r, mass, concentration, density)
    whole = profiles.nfw_correlation(r, mass, concentration, np.array(density), bias, xi_matter)
    curves = {
        "halo and surrounding matter": (whole, 1.0, "-"),
        "the halo alone (NFW)": (alone, 1.0, ":"),
        "with half the centres wrong": (whole, profiles.miscentring(0.5, np.array(0.25)), "--"),
    }
    figure = Figure((5.5, 3.4), layout="constrained")
    axes, project = figure.subplots(), profiles.Projector.onto(radii)
    for label, (contrast, offsets, style) in curves.items():
        delta_sigma = project(density * contrast * r**2, offsets)[1] / 1e12  # per pc^2
        axes.loglog(radii, delta_sigma, style, label=label)
    axes.set(xlabel="R [comoving Mpc]", ylabel=r"ΔΣ [$M_\odot$ / comoving pc$^2$]")
    axes.set_title(r"Lensing by a halo of $3 \times 10^{14}\ M_\odot$")
    axes.legend()
    return figure


if __name__ == "__main__":
    for draw in (halos, selection, lensing):
        draw().savefig(ROOT / "docs" / f"{draw.__name__}.png", dpi=100)
