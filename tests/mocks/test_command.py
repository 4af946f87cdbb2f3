import numpy as np
import pytest
from astropy.table import Table

import clustercal
from clustercal import cli, mocks
from clustercal.catalogs.loading import ClusterFile, read_clusters
from clustercal.catalogs.members import MemberFile, concentration, member_radius
from clustercal.errors import InputError
from clustercal.files import shipped_root

SMALL = ["region.ra=100 130", "region.dec=0 30", "mock.cell=12", "output.randoms=10"]


@pytest.fixture(scope="module")
def folder(catalog_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my mock")
    overrides = [*SMALL, "conditions.gradient=0.5", f"output.folder={folder}"]
    assert cli.main(["mock", str(catalog_config), "-p", *overrides]) == 0
    return folder


def test_members_give_back_the_richness_and_delta(folder):
    clusters = read_clusters(ClusterFile(folder / "clusters.fits"), identifiers=True)
    radius, _ = member_radius(MemberFile(folder / "members.fits"), clusters)
    true = np.array(Table.read(folder / "clusters.fits")["DELTA_TRUE"])
    assert np.std(concentration(radius, clusters.richness, clusters.z) - true) < 0.05 * true.std()
    members = Table.read(folder / "members.fits")
    assert np.bincount(members["ID"], members["P"])[1:] == pytest.approx(clusters.richness)


def test_the_files_measure_with_their_truth_and_their_gradient(folder):
    files = [f"{name}.file={folder / name}.fits" for name in ("clusters", "members", "randoms")]
    data = clustercal.measure_wtheta(
        shipped_root() / "measurement" / "mock_sdss.ini",
        [
            *files,
            *("bins.richness=5 inf", "bins.redshift=0.18 0.33", "bins.theta_min=30"),
            *("jackknife.patches=50", f"condition_depth.map={folder / 'condition.fits'}"),
        ],
    )
    assert data.truth["assembly_bias--c1"] == 2.45
    assert data.truth["cosmological_parameters--a_s"] == 2.141e-9
    [trend] = data.survey.trends
    assert abs(trend.slope - 0.5) < 3 * trend.slope_error < 0.4


def test_a_mock_replaces_a_mock_but_nothing_else(catalog_config, tmp_path):
    overrides = [*SMALL, "richness.range=20 300", f"output.folder={tmp_path}"]
    mocks.run(catalog_config, overrides)
    first = (tmp_path / "clusters.fits").read_bytes()
    mocks.run(catalog_config, [*overrides, "mock.seed=2"])
    assert (second := (tmp_path / "clusters.fits").read_bytes()) != first

    Table({"RA": [1.0]}).write(tmp_path / "randoms.fits", overwrite=True)
    with pytest.raises(InputError, match="has changed since it came from `clustercal mock`"):
        mocks.run(catalog_config, overrides)
    assert (tmp_path / "clusters.fits").read_bytes() == second


def test_a_mock_that_fails_midway_leaves_no_files(catalog_config, tmp_path, monkeypatch):
    monkeypatch.setattr(mocks, "MAX_MEMBERS", 10)
    with pytest.raises(InputError, match="members; the limit"):
        mocks.run(catalog_config, [*SMALL, f"output.folder={tmp_path}"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mass_richness.lna=33", "Did you mean ln_a"),
        ("mass_richness.ln_a=14.4", "ln_a = 14.4. Give a value from 25 to 40"),
        ("cosmological_parameters.h0=70", "h0 = 70. Give a value"),
        ("mock.redshift=0.3 0.2", "two rising values"),
        ("richness_mass.scatter=0.3", "only with .richness. model = forward"),
        ("richness.model=forward", "takes no"),
        ("mass_richness.beta=inf", "beta must be finite"),
        ("mock.halo_bias=castro", "Did you mean castro24"),
        ("counting.fraction=0.05", "need .richness. model = forward"),
        ("halos.file=cone.fits", "mass_unit is missing"),
        ("footprint.veto=stars.ply", "need a file too"),
    ],
)
def test_bad_settings_are_named(catalog_config, override, message):
    with pytest.raises(InputError, match=message):
        mocks.read_mock_settings(catalog_config, [override])


def test_a_measurement_config_is_recognised():
    with pytest.raises(InputError, match="is a config for `clustercal measure`"):
        mocks.run(shipped_root() / "measurement" / "mock_sdss.ini")


def test_the_shipped_vector_has_the_truth_of_the_shipped_config(catalog_config):
    data = clustercal.read_datavector(shipped_root() / "data" / "mock_sdss.fits")
    settings = mocks.read_mock_settings(catalog_config)
    assert data.truth == settings.truth(settings.relation)
    assert len(data.wtheta.w) == 80
