"""The surrogate against direct CAMB, along the chains that use it."""

import time

import numpy as np
import pytest
from astropy.table import Table

from clustercal import load_pipeline, mocks, read_chains
from clustercal.config import read_config
from clustercal.data import write_datavector
from clustercal.host.chains import chain_posterior
from clustercal.inference.chains import SURROGATE_KEY
from clustercal.inference.fitting import chi2_errors
from clustercal.measure import read_settings
from tests.pipelines import run

pytestmark = [pytest.mark.validation, pytest.mark.usefixtures("default_workspace")]
JOINT = "pipelines/joint_cosmology.ini"
EXTENDED = {"w": "-2.0 -1.0 -0.33", "wa": "-3.0 0.0 3.0", "mnu": "0.0 0.06 0.6"}
# The southern limit, square degrees, slices, ln_richness, and error of log10(lensing mass).
LARGER = {
    "DES Y3": (-14, 4990, "0.2 0.35 0.5 0.65", 4.0, 0.02),
    "LSST": (-65, 18694, "0.2 0.35 0.5 0.65 0.8", 4.4, 0.004),
}


def check_chain(options=None, values=None):
    start = time.process_time()
    run(options, values, JOINT)
    print(f"The fit took {time.process_time() - start:.0f} CPU s.")
    [chain] = read_chains(["output/joint_cosmology_emcee.txt"])
    for row in list(zip(chain.names, chain.mean, chain.sd, strict=True))[:2]:
        print("{} = {:.4f} +- {:.4f}".format(*row))
    assert chain.converged
    points = np.random.default_rng(2).choice(chain.samples, 100)
    errors = abs(chi2_errors(chain_posterior(chain.file), points))
    print("Error in chi2 at 50%, 95% and 100%:", np.quantile(errors, [0.5, 0.95, 1]))
    assert float(chain.file.metadata[SURROGATE_KEY]) < 0.3
    assert np.quantile(errors, 0.95) < 0.1


@pytest.mark.parametrize("freed", [{}, EXTENDED], ids=["as shipped", "w, wa and mnu"])
def test_chi2_is_that_of_camb_over_the_posterior(freed):
    check_chain(values={f"cosmological_parameters.{name}": text for name, text in freed.items()})


def measured_mock(dec, area, slices, ln_richness):
    low, *_, high = slices.split()
    mock = [f"mock.redshift={low} {high}", "mock.cell=9", "region.ra=0 360", f"region.dec={dec} 0"]
    mock += [f"richness_mass.ln_richness={ln_richness}", "richness_mass.scatter=0.2"]
    mock += ["mass_function.scaling=0", "counting.fraction=0", "spectra.fraction=0.3"]
    mock += ["mock.max_bias=", "photoz.sigma_z=0.005 0.008"]
    plan = mocks.plan_mock(mocks.read_mock_settings("measurement/mock_selection_catalog.ini", mock))
    bins = [f"bins.redshift={slices}", "bins.richness=20 28 41 65 inf", "bins.theta_min=39"]
    config = read_config("measurement/mock_selection.ini", [*bins, f"region.area={area}"])
    return mocks.measure_mock(plan, mocks.draw_clusters(plan, 1), read_settings(config), 1)


def write_lensing_masses(data, error, options):
    """Give each sample the model's own mass, with noise: only the surrogate is on trial."""
    bins = np.array([[*each.z_range, *each.richness_range] for each in data.samples])
    table = Table(np.minimum(bins, 300), names=["z_min", "z_max", "richness_min", "richness_max"])
    table["log10_mass_msun_h"], table["error"], table["shared_error"] = 14.0, error, error
    table["omega_m"], table["slope_omega_m"] = 0.3089, -0.65
    table.write("masses.csv")
    truth = {key.replace("--", "."): value for key, value in data.truth.items()}
    posterior = load_pipeline("pipelines/selection_bias.ini", options)
    point = posterior.point({k: x for k, x in truth.items() if k.startswith("richness_mass.")})
    noise = np.random.default_rng(1).normal(0, error, len(table))
    table["log10_mass_msun_h"] = posterior.predict(point, "lensing") + noise
    table.write("masses.csv", overwrite=True)


@pytest.mark.parametrize("survey", LARGER)
def test_that_holds_for_larger_surveys_at_the_shipped_ranges(survey):
    *shape, error = LARGER[survey]
    write_datavector("mock.fits", data := measured_mock(*shape))
    print(f"{sum(each.count for each in data.samples):,} clusters")
    options = {"clustercal.data_file": "mock.fits", "clustercal.lensing_file": "masses.csv"}
    options["lensing_like.catalogue"] = ""
    write_lensing_masses(data, error, options)
    check_chain(options)
