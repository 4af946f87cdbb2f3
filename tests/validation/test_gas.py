"""Counts and clustering of flux-limited and noise-limited samples. See docs/results.md."""

import runpy
import sys
from itertools import product

import numpy as np
import pytest
from astropy.io import fits

import clustercal
from clustercal.halos.mass_function import table_at
from clustercal.inference.fitting import derivatives, fit_at_peak
from clustercal.measure import run
from tests.validation.gas_cones import flux_limited, noise_limited, prepare
from tests.validation.test_joint_light_cones import truth

pytestmark = pytest.mark.validation


def misses(posterior, cone):
    """Return the misses and errors of ln M, Omega_m and S_8; and ln of the peak's height."""
    keys = ("cluster_mass", "ln_a"), *(("cosmological_parameters", x) for x in ("omega_m", "s_8"))

    def results(points):
        return np.column_stack(posterior.outputs(points, *keys))

    best = fit_at_peak(posterior, posterior.start)  # Its covariance matches the slopes below.
    slopes = derivatives(results, posterior, best.point)
    miss = results(best.point[np.newaxis])[0] - truth(cone)
    flat = np.log(posterior.upper - posterior.lower)[[x.startswith("cosmo") for x in best.names]]
    height = posterior.log_posterior(best.point) + flat.sum()
    return [miss, np.sqrt(np.diag(slopes.T @ best.covariance @ slopes))], height


@pytest.mark.parametrize("kind", [flux_limited, noise_limited])
def test_counts_and_clustering_give_back_masses_and_cosmology(public_data, tmp_path, kind):
    free, held, rises = [], [], []
    for box, depth in product("abc", ("near", "deep")):
        cone = prepare(public_data, tmp_path / f"{box}_{depth}", box, depth, kind)
        true = {f"cosmological_parameters.{x}": cone.cosmology[x] for x in ("omega_m", "sigma_8")}
        (found, peak), (at_truth, height) = (
            misses(cone.posterior("joint", values=values), cone) for values in ({}, true)
        )
        free.append(found)
        held.append(np.array(at_truth)[:, 0])
        rises.append(2 * (peak - height))
        print(
            f"\n{cone.name}: {free[-1][0].round(3)} +- {free[-1][1].round(3)};", held[-1].round(3)
        )
    miss, error = np.swapaxes(free, 0, 1)
    pulls = np.sqrt(np.mean((miss / error) ** 2, axis=0))
    print(f"mean miss {miss.mean(0).round(3)}, errors {error.mean(0).round(3)}, {pulls.round(2)}")
    assert pulls.max() < 1.3
    # Those are Fisher errors, of the bins. The likelihood ratio also tests what lies within them.
    print(f"the true Omega_m and sigma_8 raise chi2 by {np.round(rises, 1)}")
    assert np.sqrt(np.mean(rises) / 2) < 1.3
    # At the true cosmology the errors are ten times smaller, so this is the sharper test.
    miss, error = np.transpose(held)
    print(f"at the true cosmology: {miss.mean():+.3f}, error {error.mean():.3f}")
    assert np.sqrt(np.mean((miss / error) ** 2)) < 1.3


@pytest.mark.usefixtures("default_workspace")
def test_plancks_counts_need_the_published_mass_bias(public_data, monkeypatch):
    """Planck Collaboration (2016, XXIV) find 0.58 +- 0.04, with their temperature spectrum."""
    names = ("thetas_planck_arcmin.txt", "skyfracs_planck.txt", "noise_planck.txt")
    files = ["HFI_PCCS_SZ-union_R2.08.fits", *(f"planck_noise/{name}" for name in names)]
    monkeypatch.setattr(sys, "argv", ["", *(str(public_data / "sz" / name) for name in files)])
    runpy.run_path("examples/planck_sz.py")
    run("measurement/planck_sz.ini")
    cmb = {"omega_m": 0.315, "h0": 0.6731, "omega_b": 0.049, "n_s": 0.9655, "a_s": 2.198e-9}
    values = {f"cosmological_parameters.{name}": value for name, value in cmb.items()}
    best = clustercal.best_fit(clustercal.load_pipeline("pipelines/planck_sz.ini", None, values))
    print(f"\n1 - b = {best.point[0]:.3f} +- {best.error[0]:.3f}, chi2 {best.chi2:.1f}/{best.dof}")
    assert best.point[0] == pytest.approx(0.58, abs=2 * 0.04)


@pytest.mark.usefixtures("default_workspace")
def test_spts_counts_give_the_masses_of_its_catalogue(public_data):
    """Its column M500 is from a fit of the same counts, at a fixed cosmology."""
    file = public_data / "sz/spt/SPT2500d.fits"
    fields = file.with_name("fields.csv")
    run("measurement/spt_sz.ini", [f"clusters.file={file}", f"selection.noise={fields}"])
    fixed = {"omega_m": 0.3, "h0": 0.7, "sigma_8": 0.8}
    values = {f"cosmological_parameters.{name}": value for name, value in fixed.items()}
    posterior = clustercal.load_pipeline("pipelines/spt_sz.ini", None, values)
    point, model = posterior.at(clustercal.best_fit(posterior).point)[0], posterior.model
    rows, halos = fits.getdata(file), model.population.tables(point.cosmology)[0]
    ratios = []
    for row in rows[(rows["xi"] > 5) & (rows["redshift"] > 0.25)][::4]:
        table = table_at(halos.table, np.array([row["redshift"]], float))
        found = model.masses(point, row["xi"], table.z)
        ln_median = (found.ln_mass - found.scatter**2 / 2).item()
        share = np.interp(ln_median, table.ln_mass, table.m500c_share[0])
        ratios.append(ln_median + np.log(share / (1e14 * row["M500"])))
    print(f"\nln of our M500c over the catalogue's: {np.mean(ratios):.3f} +- {np.std(ratios):.3f}")
    assert abs(np.mean(ratios)) < 0.03
    assert np.std(ratios) < 0.05
