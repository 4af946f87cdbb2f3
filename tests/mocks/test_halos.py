import numpy as np
import pytest
from astropy.table import Table
from scipy import stats

from clustercal import mocks
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.mocks.halos import draw_richness, realised_relation
from clustercal.mocks.settings import Schechter
from clustercal.selection.mass_richness import MassRichness

LN_RICHNESS = np.linspace(np.log(3), np.log(3000), 4000)
SCHECHTER = np.exp(-1.4 * LN_RICHNESS - np.exp(LN_RICHNESS) / 47)


def mean_ln_mass(ln_richness, z, sigma=0.2):
    return 33.15 - sigma**2 / 2 + ln_richness - np.log(35) + np.log((1 + z) / 1.25)


@pytest.fixture(scope="module")
def cone():
    """Halos whose mass function is the one that the default relation implies."""
    rng, n = np.random.default_rng(1), 60_000
    z = 0.42 * rng.random(n) ** (1 / 3)
    ln_richness = rng.choice(LN_RICHNESS, n, p=SCHECHTER / SCHECHTER.sum())
    mass = np.exp(rng.normal(mean_ln_mass(ln_richness, z), 0.2))
    return Table({"RA": rng.uniform(0, 40, n), "DEC": rng.uniform(0, 20, n), "Z": z, "M200m": mass})


@pytest.fixture
def clusters_of(tmp_path):
    config = tmp_path / "halos.ini"
    config.write_text("[region]\nra = 0 40\ndec = 0 20\n[richness]\nrange = 8 2000\n")

    def clusters_of(table, *overrides, name="cone.fits", **options):
        table.write(tmp_path / name, overwrite=True, **options)
        given = f"halos.file={tmp_path / name}", "halos.mass_unit=Msun", *overrides
        return mocks.clusters_from_halos(mocks.read_mock_settings(config, given))

    return clusters_of


@pytest.mark.parametrize("ln_mass", [33.0, 35.5])
def test_richness_is_drawn_by_bayes_theorem(ln_mass):
    z, rng = np.full(20_000, 0.3), np.random.default_rng(1)
    drawn = draw_richness(
        np.full(len(z), ln_mass), z, MassRichness(33.15, 1, 1, 0.5), Schechter(), rng
    )
    posterior = SCHECHTER * stats.norm.pdf(ln_mass, mean_ln_mass(LN_RICHNESS, 0.3, 0.5), 0.5)
    below = np.cumsum(posterior) / posterior.sum()
    assert stats.kstest(np.log(drawn), lambda x: np.interp(x, LN_RICHNESS, below)).pvalue > 0.001


def test_clusters_have_the_relation_asked_for(cone, clusters_of):
    clusters = clusters_of(cone)
    found, errors = realised_relation(clusters)
    assert np.all(
        np.abs(np.array([found.ln_a, found.alpha, found.beta]) - [33.15, 1, 1]) < 3 * errors
    )
    assert errors[0] < 0.01
    assert found.sigma == pytest.approx(0.2, abs=0.006)
    assert clusters.truth["projection--f"] == 0


def test_bare_text_in_other_units_gives_the_same_clusters(cone, clusters_of):
    scaled = cone[:5000].copy()
    scaled["M200m"] *= 0.6774
    numbers = "halos.ra=1", "halos.dec=2", "halos.z=3", "halos.mass=4", "halos.mass_unit=Msun/h"
    found = clusters_of(scaled, *numbers, name="cone.txt", format="ascii.no_header")
    assert found.richness == pytest.approx(clusters_of(cone[:5000]).richness)
    assert clusters_of(scaled, *numbers, name="cone.csv").richness == pytest.approx(found.richness)


@pytest.mark.parametrize(("unit", "stated"), [("Msun/h", "Msun"), ("solMass", "Msun/h")])
def test_a_mass_unit_that_the_file_contradicts_is_refused(unit, stated, cone, clusters_of, recwarn):
    marked = cone[:5].copy()
    marked["M200m"].unit = unit
    with pytest.raises(InputError, match=r"M200m is in .* but \[halos\] mass_unit is"):
        clusters_of(marked, f"halos.mass_unit={stated}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("richness.range=2 300", "complete only above a richness of"),
        ("mock.redshift=0.2 0.42", r"Narrow \[mock\] redshift"),
        ("region.ra=0 50", "no halos in 1[89]% of the footprint"),
        ("halos.mass=Z", "not its logarithm"),
        ("halos.mass=Mvir", "no column Mvir"),
    ],
)
def test_a_cone_that_cannot_fill_the_survey_is_refused(cone, clusters_of, override, message):
    with pytest.raises(InputError, match=message):
        clusters_of(cone, override)


def test_the_shipped_config_reads_the_pinocchio_cone(public_data, tmp_path, capsys):
    file = public_data / "halos" / "pinocchio.example.plc.out"
    config = shipped_root() / "measurement" / "mock_halos_catalog.ini"
    mocks.run(config, [f"halos.file={file}", f"output.folder={tmp_path}"])
    clusters = Table.read(tmp_path / "clusters.fits")
    assert np.median(clusters["MASS"] / clusters["LAMBDA"]) == pytest.approx(6.8e12, rel=0.05)
    assert clusters["DEC"].min() >= 60
    assert "own halos have ln_a = 33.1" in capsys.readouterr().out
