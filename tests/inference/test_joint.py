"""The forward richness model, counts and lensing, through the shipped pipelines."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table
from numpy.testing import assert_allclose

from clustercal import load_pipeline
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.surrogate import Focus
from clustercal.cosmology.universe import Cosmology
from clustercal.data import Survey, read_datavector, write_datavector
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.halos.bias import tinker10_bias
from clustercal.host.guards import stages_of
from clustercal.inference.fitting import best_fit, chi2_errors
from tests.pipelines import SDSS

pytestmark = pytest.mark.usefixtures("workspace")
SELECTION, JOINT = "pipelines/selection_bias.ini", "pipelines/joint_cosmology.ini"
DATA = Path("data/sdss_dr8_ngc.fits")
BIAS, MASS = ("cluster_bias", "bias"), ("cluster_mass", "mean")
# All three probes, at the cosmology whose CAMB run other tests have cached.
PLANCK = {
    "pipeline.values": "values/selection_bias.ini",
    "pipeline.priors": "priors/selection_bias.ini",
    "pipeline.extra_output": "cluster_mass/ln_a",
}
NO_W = {"pipeline.modules": "richness_mass counts_like lensing_like"}


def test_lensing_and_clustering_need_a_boost_on_sdss():
    posterior = load_pipeline(SELECTION)
    fit = best_fit(posterior)
    b0 = posterior.names.index("selection_bias--b0")
    assert fit.chi2 < 1.3 * fit.dof
    assert 1 + fit.error[b0] < fit.point[b0] < 1.4
    # Simet et al. (2017), as Baxter et al. (2016) quote it, with twice its error.
    assert posterior.outputs(fit.point, ("cluster_mass", "ln_a"))[0] == pytest.approx(
        33.23, abs=0.18
    )


def test_many_points_at_once_give_what_cosmosis_gives():
    more = {
        "selection_bias.mass_slope": (-0.5, 0.1, 0.5),
        "selection_bias.excess": (0.0, 0.2, 1.0),
        "selection_bias.r0": (10.0, 30.0, 60.0),
        "mass_function.scaling": (-0.2, 0.0, 0.2),
    }
    posterior = load_pipeline(JOINT, PLANCK, more)
    points = np.random.default_rng(1).uniform(
        posterior.lower, posterior.upper, (12, len(posterior.names))
    )
    assert posterior.is_fast
    alone = [posterior.pipeline.likelihood(point)[0] for point in points]
    assert np.isfinite(alone).all()
    assert_allclose(posterior.log_likelihood(points), alone, 1e-9)


def test_selection_changes_the_biases_as_its_formulas_say():
    more = {"selection_bias.mass_slope": (-1.0, 0.0, 1.0), "selection_bias.excess": (0.0, 0.0, 1.0)}
    posterior = load_pipeline(SELECTION, values=more)
    plain = {"selection_bias.b0": 1.0}
    bias, mass = posterior.outputs(posterior.point(plain), BIAS, MASS)

    tilted = posterior.point({"selection_bias.b0": 1.2, "selection_bias.mass_slope": 0.05})
    power_law = 1.2 * (mass * 0.6774 / 5e14) ** 0.05
    assert_allclose(posterior.outputs(tilted, BIAS)[0], bias * power_law, 4e-3)

    # In the first row, a boost that changes with scale acts as a constant one of that size.
    rows, sample = posterior.data.wtheta, posterior.data.samples[0]
    chi = stored_universe(Cosmology(), 0.5, 10.0, False).distance(
        sample.nodes.weight @ sample.nodes.z
    )
    boost = 1.1 + 0.5 * np.exp(-rows.theta[0] * chi * 0.6774 / 30)
    by_scale = posterior.predict(
        posterior.point({"selection_bias.b0": 1.1, "selection_bias.excess": 0.5})
    )
    constant = posterior.predict(posterior.point({"selection_bias.b0": boost}))
    assert by_scale[0] == pytest.approx(constant[0], 2e-3)
    assert by_scale[3] < 0.9 * constant[3]


def test_the_mass_at_the_pivot_is_what_the_stage_gives_there():
    posterior = load_pipeline(JOINT, PLANCK | NO_W)
    block = posterior.pipeline.run_parameters(posterior.start)
    ln_mass, sd = posterior.model.masses(
        stages_of(posterior.pipeline)[0].point(block), [150.0, 35.0], [0.25]
    )
    assert ln_mass[0, 1] == pytest.approx(block["cluster_mass", "ln_a"], abs=1e-3)
    # In rich clusters, the scatter in ln M is near that in ln(richness) over the slope.
    assert sd[0, 0] == pytest.approx(np.sqrt(0.2**2 + 1 / 150) / 0.75, 0.1)


def test_lensing_masses_are_compared_at_the_tables_omega_m():
    posterior = load_pipeline(JOINT, PLANCK | NO_W)
    mass = posterior.at_start("cluster_mass", "lensing")
    shift = posterior.at_start("data_vector", "lensing_theory") - np.log10(mass)
    assert_allclose(shift, np.array([0.65, 0.66, 0.68, 0.77, 0.65]) * (0.3089 - 0.3))


def with_survey(**changes):
    data = read_datavector(DATA)
    write_datavector("other.fits", replace(data, survey=replace(data.survey, **changes)))
    return {"clustercal.data_file": "other.fits"}


def test_a_lensing_table_of_whole_richnesses_has_the_edges_of_the_unrounded_ones():
    def masses(options):
        return load_pipeline(JOINT, PLANCK | NO_W | options).at_start("cluster_mass", "lensing")

    plain, rounded = masses({}), masses(with_survey(richness_step=1.0))
    table = Table.read("data/sdss_lensing.csv", format="ascii.csv", comment="#")
    table["richness_min"] = [19.5, 27.5, 37.5, 50.5, 69.5]
    table["richness_max"] = [27.5, 37.5, 50.5, 69.5, 139.5]
    table.write("moved.csv")
    assert_allclose(rounded, masses({"clustercal.lensing_file": "moved.csv"}))
    assert rounded[0] < 0.98 * plain[0]


def test_counts_need_an_area_and_the_other_probes_do_not():
    options = with_survey(area=None, area_error=0.0)
    with pytest.raises(InputError, match="no effective area"):
        load_pipeline(JOINT, PLANCK | NO_W | options)
    load_pipeline(SELECTION, options | {"pipeline.modules": "richness_mass lensing_like"})


def test_the_error_of_the_area_is_common_to_all_counts():
    def covariance(error):
        posterior = load_pipeline(JOINT, PLANCK | NO_W | with_survey(area=2.0, area_error=error))
        return np.linalg.inv(posterior.at_start("data_vector", "counts_inverse_covariance"))

    counts = [sample.count for sample in read_datavector(DATA).samples]
    assert_allclose(covariance(0.1) - covariance(0.0), 0.05**2 * np.outer(counts, counts))


def test_the_sdss_lensing_table_is_refused_for_another_catalogue():
    write_datavector(
        "des.fits", replace(read_datavector(DATA), origin="DES", config="", survey=Survey(2.0))
    )
    with pytest.raises(InputError, match="table for your own catalogue"):
        load_pipeline(JOINT, PLANCK | NO_W | {"clustercal.data_file": "des.fits"})


@pytest.mark.parametrize(
    ("pipeline", "module"), [(SDSS, "mass_richness"), (SELECTION, "richness_mass")]
)
def test_a_users_table_replaces_the_halo_bias(pipeline, module):
    nu = np.array([4.0, 1.0, 2.0])
    table = np.column_stack([nu, 1.1 * tinker10_bias(1.68647 / nu)])
    np.savetxt("bias.txt", table, header="nu bias")
    alone = {"pipeline.modules": module}
    own = {f"{module}.halo_bias": "table", f"{module}.halo_bias_file": "bias.txt"}
    found, usual = (load_pipeline(pipeline, alone | each).at_start(*BIAS) for each in (own, {}))
    assert_allclose(found, 1.1 * usual, 1e-6)
    with pytest.raises(InputError, match="go together"):
        load_pipeline(pipeline, alone | own | {f"{module}.halo_bias": "castro24"})


def test_the_surrogate_gives_the_chi2_of_camb_and_keeps_to_its_box():
    section = "cosmological_parameters"
    fixed = {"omega_m": 0.28, "h0": 0.7, "omega_b": 0.049, "n_s": 0.965}
    values = {f"{section}.{name}": value for name, value in fixed.items()}
    surrogate = load_pipeline(JOINT, values=values)
    direct = load_pipeline(JOINT, {"clustercal.power": "camb"}, values)
    assert len(surrogate.model.context.surrogates) == 3
    assert surrogate.chi2(surrogate.start) == pytest.approx(direct.chi2(direct.start), abs=0.02)
    # The check must reach CAMB even while the surrogates wait to be refitted.
    off = 2 * (direct.log_likelihood(direct.start) - surrogate.log_likelihood(surrogate.start))
    surrogate.model.context.surrogates.refine(Focus())
    assert chi2_errors(surrogate, surrogate.start[np.newaxis]) == pytest.approx([off], rel=0.2)
    points = surrogate.point({f"{section}.sigma_8": [0.7, 0.8, 0.95]})
    assert surrogate.evaluator.can_batch(cosmologies=True)
    one_by_one = [surrogate.pipeline.likelihood(each)[0] for each in points]
    assert surrogate.log_likelihood(points) == pytest.approx(one_by_one, rel=1e-8)
    with pytest.raises(InputError, match="outside the surrogate's box"):
        surrogate.chi2(surrogate.point({f"{section}.sigma_8": 1.25}))


def test_a_report_finds_what_the_run_cached_although_it_uses_the_installed_modules():
    module = "modules/counts_like/clustercal_counts_like.py"
    from_stub = load_pipeline(JOINT, PLANCK | NO_W).fingerprint
    code = (shipped_root() / module).read_text()
    for text in (code, code + "# edited\n"):
        Path(module).write_text(text)
        assert (load_pipeline(JOINT, PLANCK | NO_W).fingerprint == from_stub) == (text == code)


def test_a_lensing_table_goes_by_the_richest_cluster_where_the_data_record_it():
    renamed = replace(read_datavector(DATA), origin="mine", config="")
    options = PLANCK | NO_W | {"clustercal.data_file": "mine.fits"}
    write_datavector(
        "mine.fits", replace(renamed, survey=replace(renamed.survey, richest=296.1795))
    )
    load_pipeline(JOINT, options)
    with pytest.raises(
        InputError, match=r"richest cluster has 296\.18, but the data vector's has 299"
    ):
        load_pipeline(JOINT, PLANCK | NO_W | with_survey(richest=299.46))
