"""Columns are used by their meaning: weights, formulas, logarithms and redshifts."""

import h5py
import numpy as np
import pytest
from astropy.table import Table
from numpy.testing import assert_allclose

from clustercal.catalogs.loading import (
    CatalogueFile,
    ClusterFile,
    GalaxyFile,
    read_clusters,
    read_galaxies,
    read_randoms,
)
from clustercal.errors import InputError

N = 400
RNG = np.random.default_rng(3)
SKY = {"RA": RNG.uniform(10, 80, N), "DEC": RNG.uniform(-30, 30, N), "Z": RNG.uniform(0.1, 0.4, N)}
RICHNESS = 20 * (1 + RNG.pareto(3, N))
MASS = 1e14 * (RICHNESS / 20) ** 1.3
WEIGHT = RNG.uniform(0.8, 1.2, N)


@pytest.fixture
def written(tmp_path):
    def write(columns, units=None):
        Table(SKY | columns, units=units).write(tmp_path / "a.ecsv", overwrite=True)
        return tmp_path / "a.ecsv"

    return write


READERS = {
    "clusters": lambda path, **keys: read_clusters(ClusterFile(path, sigma_z=0, **keys)),
    "randoms": lambda path, **keys: read_randoms(CatalogueFile(path, **keys)),
    "galaxies": lambda path, **keys: read_galaxies(GalaxyFile(path, sigma_z=0, **keys)).galaxies,
}


@pytest.mark.parametrize("section", READERS)
@pytest.mark.parametrize("name", ["WEIGHT_SYSTOT", "w_sys", "sysWeight", "WT", "completeness"])
def test_a_column_like_a_weight_is_used_or_declined_but_never_passed_over(section, name, written):
    path, read = (
        written({"LAMBDA": RICHNESS, "WEIGHT": np.full(N, 2), name: WEIGHT}),
        READERS[section],
    )
    with pytest.raises(InputError, match=rf"unused: {name}\. Set \[{section}\] weight"):
        read(path)
    assert_allclose(read(path, weight=f"weight * {name}").weight, 2 * WEIGHT)
    declined = read(path, weight="none")
    assert declined.weight is None
    assert declined.read_as.endswith(f"weight = none; not used: WEIGHT, {name}")


def test_other_columns_are_not_taken_for_weights(written):
    others = dict.fromkeys(["W", "W1", "w1mpro", "M500cUncorr", "z_weighted", "WIDTH"], WEIGHT)
    assert READERS["clusters"](written({"LAMBDA": RICHNESS} | others)).weight is None


def test_bosss_weights_are_refused_with_their_formula_and_1_is_no_column(written):
    path = written(dict.fromkeys(["WEIGHT_SYSTOT", "WEIGHT_CP", "WEIGHT_NOZ"], WEIGHT))
    with pytest.raises(InputError, match=r"\(WEIGHT_CP \+ WEIGHT_NOZ - 1\)"):
        READERS["galaxies"](path)
    with pytest.raises(InputError, match="weight = none"):
        READERS["galaxies"](path, weight="1")


@pytest.mark.parametrize(
    ("name", "unit", "values", "formula", "meant"),
    [
        ("logM200", None, np.log10(MASS), "10**logM200", MASS),
        ("log10(M)", None, np.log10(MASS), '10**"log10(M)"', MASS),
        ("lnY", None, np.log(MASS / 2e14), "exp(lnY)", MASS / 2e14),
        ("M", "dex(solMass)", np.log10(MASS), "10**M", MASS),
        ("M200", None, np.log10(MASS), "10**M200", MASS),
        ("lambda", None, np.log(MASS), "exp(lambda)", MASS),
        ("N200", None, np.log10(RICHNESS), "10**N200", RICHNESS),
    ],
)
def test_a_logarithm_is_refused_with_the_formula_that_undoes_it(
    name, unit, values, formula, meant, written
):
    path = written({name: values}, unit and {name: unit})
    with pytest.raises(InputError, match="is a logarithm") as refusal:
        READERS["clusters"](path, richness=name)
    assert f"richness = {formula} " in str(refusal.value)
    assert_allclose(READERS["clusters"](path, richness=formula).richness, meant)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("M14", MASS / 1e14),
        ("Lgal", RICHNESS),
        ("lambda", RNG.uniform(45, 60, N)),
        ("lambda", np.linspace(5.04, 9.96, N)),
    ],
)
def test_a_small_or_narrow_observable_is_no_logarithm(name, values, written):
    assert_allclose(READERS["clusters"](written({name: values}), richness=name).richness, values)


def test_any_column_or_cut_takes_a_formula_which_passes_on_what_is_missing(written):
    logs = np.where(np.arange(N) == 4, -99, np.log10(MASS))
    path, keys = written({"logM": logs, "cz": SKY["Z"] * 3e5}), {"z": "CZ / 3e5"}
    with pytest.raises(InputError, match=r"10\^logm is not a richness .* row 5 "):
        READERS["clusters"](path, richness="10^logm", **keys)
    with pytest.raises(InputError, match="is a logarithm"):
        READERS["clusters"](path, richness="logM + 0.15", **keys)
    kept = READERS["clusters"](path, richness="2 * 10^logm", cuts="-logM + 14.2 < 0", **keys)
    assert_allclose([kept.richness, kept.z], [2 * MASS[logs > 14.2], SKY["Z"][logs > 14.2]])


@pytest.mark.parametrize("text", ["Z.real", "print(Z)", "Z[0]", "Z if Z else 1", "Z +", "Z*" * 200])
def test_a_formula_is_only_arithmetic(text, written):
    with pytest.raises(InputError, match="no column"):
        READERS["randoms"](written({}), weight=text)


def test_redmagic_has_its_own_redshifts_and_its_randoms_in_the_same_file(tmp_path):
    with h5py.File(path := tmp_path / "y3.h5", "w") as file:
        for group in ("catalog/redmagic", "randoms/redmagic"):
            file[f"{group}/ra"], file[f"{group}/dec"] = SKY["RA"], SKY["DEC"]
        file["catalog/redmagic/zspec"] = np.where(WEIGHT > 1.15, 0.5, -1)
        file["catalog/redmagic/zredmagic"] = SKY["Z"]
        file["catalog/redmagic/zredmagic_e"] = WEIGHT / 50
        file["randoms/redmagic/z"], file["index"] = SKY["Z"][::-1], [0, 3]
    keys = {"table": "catalog/redmagic", "randoms_table": "randoms/redmagic"}
    survey = read_galaxies(GalaxyFile(path, randoms_select="index", **keys))
    assert_allclose([survey.galaxies.z, survey.galaxies.z_err], [SKY["Z"], WEIGHT / 50])
    assert_allclose(survey.randoms.z, SKY["Z"][[-1, -4]])
    with pytest.raises(InputError, match=r"set \[galaxies\] randoms_table"):
        read_galaxies(GalaxyFile(path, table=keys["table"], randoms=path))


def test_spectra_are_not_taken_unasked_beside_an_unknown_photo_z(tmp_path):
    columns = {"ra": SKY["RA"], "dec": SKY["DEC"], "zspec": SKY["Z"], "DNF_Z": SKY["Z"]}
    Table(columns).write(tmp_path / "a.fits")
    with pytest.raises(InputError, match=r"DNF_Z beside the spectroscopic zspec"):
        read_galaxies(GalaxyFile(tmp_path / "a.fits"))
