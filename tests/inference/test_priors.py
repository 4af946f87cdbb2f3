from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

from clustercal import load_pipeline, read_chains, read_datavector, write_datavector
from clustercal.errors import InputError
from clustercal.gaussian_prior import full_key, read_prior_chain, read_prior_table
from clustercal.report import verdict
from tests.builders import elsewhere
from tests.fitted import CHAIN, fitted_folder

TABLE = """parameter,mean,sd,mass_richness.alpha,mass_richness.ln_a
mass_richness.ln_a,33.5,0.1,-0.6,1
mass_richness.alpha,1.1,0.2,1,-0.6
"""
OPTIONS = {
    "pipeline.modules": "matter_w mass_richness wtheta_like gaussian_prior",
    "gaussian_prior.table": "prior.csv",
}


def test_a_table_gives_a_correlated_prior_on_varied_parameters(workspace):
    Path("prior.csv").write_text(TABLE)
    posterior = load_pipeline("pipelines/sdss_dr8.ini", OPTIONS)
    values = np.array([[33.5, 1.1], [33.7, 1.4], [33.7, 0.8]])
    points = posterior.point(
        {"mass_richness.ln_a": values[:, 0], "mass_richness.alpha": values[:, 1]}
    )
    [found] = posterior.outputs(points, ("likelihoods", "gaussian_prior_like"))
    expected = multivariate_normal([33.5, 1.1], [[0.01, -0.012], [-0.012, 0.04]]).logpdf(values)
    assert_allclose(found - found[0], expected - expected[0])
    with pytest.raises(InputError, match="does not vary it"):
        load_pipeline("pipelines/sdss_dr8.ini", OPTIONS, {"mass_richness.alpha": 1.0})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("-0.6", "-1.6", "positive definite"), ("0.2,1,", "0.2,0.04,", "self-correlation")],
)
def test_a_table_that_is_no_correlation_is_refused(tmp_path, old, new, message):
    (file := tmp_path / "prior.csv").write_text(TABLE.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_prior_table(file)


def test_a_chain_in_plancks_layout_gives_weighted_moments_under_our_names(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "base.paramnames").write_text("omegam* \\Omega_m\nH0* H_0\n")
    for number in (1, 2):
        # Weights that narrow unit variances to a half.
        x, y = rng.normal(size=(2, 4000))
        rows = [np.exp(-(x**2 + y**2) / 2), x**2, 0.31 + 0.01 * x, 67 + y - x]
        np.savetxt(tmp_path / f"base_{number}.txt", np.transpose(rows))
    found = read_prior_chain(tmp_path / "base_1.txt", [full_key("omega_m"), full_key("h0")])
    assert_allclose(found.mean, [0.31, 0.67], atol=5e-4)
    assert_allclose(found.covariance, [[5e-5, -5e-5], [-5e-5, 1e-4]], 0.06)


def planck_like(size=3000):
    """Return columns under our names, with neutrinos of 0.06 eV."""
    x = np.random.default_rng(1).normal(size=(4, size))
    c = {"h0": 0.67 + 0.005 * x[0], "ombh2": 0.0224 + 2e-4 * x[1], "omch2": 0.12 + 0.001 * x[2]}
    c["ommh2"] = c["ombh2"] + c["omch2"] + 0.06 / 93.14
    c |= {"omega_m": c["ommh2"] / c["h0"] ** 2, "omega_b": c["ombh2"] / c["h0"] ** 2}
    c |= {"sigma_8": 0.81 + 0.006 * x[3], "a_s": 2.1e-9 + 3e-11 * x[3], "H0": 100 * c["h0"]}
    c |= {"s_8": c["sigma_8"] * np.sqrt(c["omega_m"] / 0.3), "logA": np.log(1e10 * c["a_s"])}
    return c | {"100ombh2": 100 * c["ombh2"], "1e9a_s": 1e9 * c["a_s"], "de": 1 - c["omega_m"]}


def save_cobaya(folder, names, rows, theory="camb", sampler=None):
    info = {"theory": {theory: {}}, "likelihood": {"x": {}}, "sampler": sampler or {"mcmc": {}}}
    info["params"] = {name: {"prior": {"min": -99, "max": 99}} for name in names}
    (folder / "c.updated.yaml").write_text(yaml.safe_dump(info, sort_keys=False))
    np.savetxt(folder / "c.1.txt", np.column_stack([*rows, *[rows[1]] * 4]))
    return folder / "c.1.txt"


def save_cosmosis(path, names, rows, ending="#complete=1", tail="post\tweight"):
    header = "\t".join(f"cosmological_parameters--{name}" for name in names)
    header = f"#{header}\t{tail}\n#sampler=multinest\n#n_varied={len(names)}"
    np.savetxt(path, np.transpose(rows), header=header, footer=ending, comments="")
    return path


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("classy", "omega_b=ombh2 omega_m=ommh2 h=h0 A_s=a_s sigma8=sigma_8"),
        ("classy", "omega_b=ombh2 omega_m=ommh2 Omega_m=omega_m H0=H0 logA=logA S8=s_8"),
        ("camb", "ombh2=ombh2 omch2=omch2 H0=H0 As=a_s S8=s_8"),
        ("camb", "Omega_b=omega_b omegamh2=ommh2 H0=H0 As_1e9=1e9a_s sigma8=sigma_8"),
        ("cosmosis", "ombh2=ombh2 omega_m=omega_m hubble=H0 log1e10As=logA S_8=s_8"),
        ("paramnames", "omega_b=omega_b omega_m=omega_m h0=h0 a_s=a_s sigma_8=sigma_8"),
        ("paramnames", "omega_b=ombh2 omega_cdm=omch2 H0=H0 ln10^{10}A_s=logA sigma8=sigma_8"),
        (
            "paramnames",
            r"omega_b~10^{-2}\omega{}_{b}=100ombh2 Omega_Lambda=de H0=H0 A_s~10^{-9}A_{s}=1e9a_s "
            "S_8=s_8",
        ),
    ],
)
def test_each_codes_names_are_read_by_their_meaning(tmp_path, code, names):
    truth, one = planck_like(), np.ones(3000)
    names = dict(each.split("=") for each in names.split())
    rows = [truth[each] for each in names.values()]
    if code == "cosmosis":
        path = save_cosmosis(tmp_path / "c.txt", names, [*rows, one, one])
    elif code == "paramnames":
        (tmp_path / "run_.paramnames").write_text("\n".join(names).replace("~", " "))
        np.savetxt(path := tmp_path / "run__1.txt", np.transpose([one, one, *rows]))
    else:
        path = save_cobaya(tmp_path, names, [one, one, *rows], code)
    asked = {"omega_m": "omega_m", "omega_b": "omega_b", "H0": "h0", "As": "a_s", "S8": "s_8"}
    for name, ours in (asked | {"sigma_8": "sigma_8"}).items():
        found = read_prior_chain(path, [full_key(name)])
        kept = truth[ours][0 if code == "cosmosis" else 900 :]
        assert_allclose([*found.mean, found.covariance.item()], [kept.mean(), kept.var()], 1e-4)


def test_cobayas_renames_and_fixed_values_are_used(tmp_path):
    one, truth = np.ones(3000), planck_like()
    path = save_cobaya(tmp_path, ["baryons"], [one, one, truth["ombh2"]])
    info = yaml.safe_load((file := tmp_path / "c.updated.yaml").read_text())
    info["params"]["baryons"]["renames"] = ["omega_b", "omegabh2"]
    info["params"]["H0"] = {"value": 70.0}
    file.write_text(yaml.safe_dump(info))
    assert read_prior_chain(path, [full_key("omega_b")]).mean == pytest.approx(0.0224 / 0.49, 1e-3)


def test_a_density_that_may_or_may_not_include_h_is_refused(tmp_path):
    one, truth = np.ones(3000), planck_like()
    path = save_cobaya(tmp_path, ["omega_m", "H0"], [one, one, truth["ommh2"], truth["H0"]])
    with pytest.raises(InputError, match="call it ommh2 if so, or else Omega_m"):
        read_prior_chain(path, [full_key("omega_m")])


@pytest.mark.parametrize("code", ["cobaya", "cosmomc"])
def test_a_tempered_chain_is_cooled(tmp_path, code):
    x = np.random.default_rng(2).normal(scale=np.sqrt(3), size=20_000)
    rows = [np.ones(len(x)), x**2 / 2 / 3, 0.3 + 0.01 * x]
    if code == "cobaya":
        path = save_cobaya(tmp_path, ["omegam"], rows, sampler={"mcmc": {"temperature": 3}})
    else:
        (tmp_path / "c.paramnames").write_text("omegam\n")
        (tmp_path / "c.inputparams").write_text("action = 0\ntemperature = 3\n")
        np.savetxt(path := tmp_path / "c_1.txt", np.transpose(rows))
    found = read_prior_chain(path, [full_key("omega_m")])
    assert np.sqrt(found.covariance.item()) == pytest.approx(0.01, 0.02)


def test_nested_samples_have_no_burn_in_and_too_few_are_refused(tmp_path):
    rows = np.array([np.ones(1000), np.ones(1000), np.linspace(0.2, 0.4, 1000)])
    path = save_cobaya(tmp_path, ["omegam"], rows, sampler={"polychord": {}})
    assert read_prior_chain(path, [full_key("omega_m")]).mean == pytest.approx(0.3)
    with pytest.raises(InputError, match="35 of the 100 effective samples"):
        read_prior_chain(save_cobaya(tmp_path, ["omegam"], rows[:, :50]), [full_key("omega_m")])


@pytest.mark.parametrize("tail", ["post\tweight", "like\tweight"])
def test_an_old_nested_chain_gives_its_last_samples_if_it_ended(tmp_path, tail):
    rows = [np.r_[np.full(300, 0.9), np.linspace(0.2, 0.4, 500)], *np.ones((2, 800))]
    path = save_cosmosis(tmp_path / "c.txt", ["omega_m"], rows, "#nsample=500", tail)
    assert read_prior_chain(path, [full_key("omega_m")]).mean == pytest.approx(0.3)
    for ending in ("", "#nsample=900", "#nsample=500\n#clustercal_chain_format=2"):
        with pytest.raises(InputError, match="did not finish"):
            read_prior_chain(save_cosmosis(path, ["omega_m"], rows, ending), [full_key("omega_m")])


def test_a_damaged_chain_is_refused_for_what_it_lacks(tmp_path):
    rows, wanted = np.random.default_rng(0).random((3, 900)), [full_key("omega_m")]
    for tail, message in [("post\tprior", "no column weight"), ("post", "not 2 numbers each")]:
        with pytest.raises(InputError, match=message):
            read_prior_chain(
                save_cosmosis(tmp_path / "c.txt", ["omega_m"], rows, tail=tail), wanted
            )
    np.savetxt(tmp_path / "c.txt", rows.T)
    with pytest.raises(InputError, match="nothing names its columns"):
        read_prior_chain(tmp_path / "c.txt", wanted)


@pytest.fixture
def own_chain_as_prior(workspace, tmp_path_factory):
    chain = fitted_folder(tmp_path_factory.getbasetemp()) / CHAIN
    options = {"gaussian_prior.chain": chain, "gaussian_prior.parameters": "mass_richness.beta"}
    options["pipeline.modules"] = OPTIONS["pipeline.modules"]

    def load(data=None):
        if data:
            write_datavector("other.fits", data)
        changes = {"clustercal.data_file": "other.fits"} if data else {}
        return load_pipeline("pipelines/sdss_dr8.ini", options | changes)

    return load


def test_a_chain_of_the_same_clusters_is_no_prior(own_chain_as_prior):
    for data in (None, replace(read_datavector("data/sdss_dr8_ngc.fits"), origin="A copy")):
        with pytest.raises(InputError, match="would count twice"):
            own_chain_as_prior(data)


def test_a_chain_of_other_clusters_is_a_prior_only_if_it_passes_its_verdict(
    own_chain_as_prior, monkeypatch
):
    data = elsewhere(read_datavector("data/sdss_dr8_ngc.fits"))
    monkeypatch.setattr(verdict, "FAILING_P", 1.0)
    with pytest.raises(InputError, match="fails its verdict"):
        own_chain_as_prior(data)
    monkeypatch.setattr(verdict, "failures", lambda _: [])
    assert "gaussian_prior" in own_chain_as_prior(data).likelihoods


def test_one_of_our_own_chains_gives_its_moments(tmp_path_factory):
    path = fitted_folder(tmp_path_factory.getbasetemp()) / CHAIN
    found, [chain] = read_prior_chain(path, ["mass_richness.beta"]), read_chains([path])
    assert_allclose([*found.mean, found.covariance.item()], [chain.mean[2], chain.sd[2] ** 2], 1e-3)
    with pytest.raises(InputError, match="no samples of"):
        read_prior_chain(path, [full_key("sigma_8")])


def test_a_tables_columns_may_be_in_any_order_but_not_blank(tmp_path):
    (file := tmp_path / "prior.csv").write_text("sd,mean,parameter\n0.1,0.3,omega_m\n")
    found = read_prior_table(file)
    assert_allclose([*found.mean, *found.covariance[0]], [0.3, 0.01])
    file.write_text(TABLE.replace("1.1", ""))
    with pytest.raises(InputError, match="mean has no number in row 2"):
        read_prior_table(file)


def test_a_blind_chain_gives_no_prior(tmp_path, tmp_path_factory):
    text = (fitted_folder(tmp_path_factory.getbasetemp()) / CHAIN).read_text()
    (file := tmp_path / "blind.txt").write_text(text.replace("\n", "\n#clustercal_blind=yes\n", 1))
    with pytest.raises(InputError, match="is blind"):
        read_prior_chain(file, ["mass_richness.beta"])


@pytest.mark.parametrize("lines", ["[gaussian_prior]\ntable", "[clustercal]\nlensing_file"])
def test_a_table_that_no_module_fits_is_refused(default_workspace, lines):
    text = f"%include pipelines/sdss_dr8.ini\n{lines} = data/sdss_lensing.csv\n"
    Path("mine.ini").write_text(text)
    with pytest.raises(InputError, match="would be ignored"):
        load_pipeline("mine.ini")
