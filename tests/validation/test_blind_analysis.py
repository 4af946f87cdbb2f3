"""A blind analysis from the catalogue to the masses: what moves, and what each output says."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from astropy.table import Table

import clustercal
from clustercal.measure.blinding import Shift
from tests.cones import default_posterior, measure_cone

pytestmark = pytest.mark.validation

PHRASE = "seven green herons"
SHIFT = Shift.of(PHRASE)
SHIFTED_COSMOLOGY = {
    "cosmological_parameters.omega_m": SHIFT.omega_m,
    "cosmological_parameters.sigma_8": SHIFT.sigma_8,
}


def sdss(public_data):
    return [
        f"clusters.file={public_data}/sdss/redmapper_dr8_public_v5.10_catalog.fits.gz",
        f"randoms.footprint={public_data}/sdss/boss_survey.ply",
        "randoms.multiple=60",
        "jackknife.patches=200",
    ]


def both_ways(config, overrides):
    return (
        clustercal.measure_wtheta(config, [*overrides, *more])
        for more in ([], [f"blinding.phrase={PHRASE}"])
    )


def fit(pipeline, data):
    found = clustercal.best_fit(clustercal.load_pipeline(pipeline, data=data))
    return found.point[found.names.index("mass_richness--ln_a")], found.chi2 / found.dof


def test_clustering_and_counts_move_together_and_fit_as_well(public_data, default_workspace):
    true, hidden = both_ways("measurement/sdss_dr8_ngc.ini", sdss(public_data))
    before, after = (fit("pipelines/mass_richness.ini", data) for data in (true, hidden))
    # The fit keeps its own cosmology, which is worth up to 0.12.
    assert after[0] - before[0] == pytest.approx(SHIFT.ln_mass, abs=0.12)
    assert after[1] == pytest.approx(before[1], abs=0.12)

    # Abundance matching: the masses at which halos are as many as the clusters.
    def matched(data, cosmology):
        from scipy.optimize import brentq

        model, total = clustercal.Model(data, "richness_mass"), sum(s.count for s in data.samples)

        def point(x):
            return cosmology | {"richness_mass.ln_richness": x, "richness_mass.mass_slope": 0.8}

        x = brentq(lambda x: model.predict(point(x), "counts").sum() - total, 3, 6)
        return model.clusters(point(x)).ln_a

    moved = matched(hidden, SHIFTED_COSMOLOGY) - matched(true, {})
    assert moved == pytest.approx(SHIFT.ln_mass, abs=0.06)


@pytest.mark.parametrize("area", [[], ["region.area=6953"]])
def test_no_phrase_moves_chi2_by_half_of_its_sigma(public_data, area):
    def significance(phrase):
        data = measure_cone(public_data, 3, "LAMBDA", 0.8, *area, f"blinding.phrase={phrase}")
        found = clustercal.best_fit(default_posterior(data))
        return (found.chi2 - found.dof) / (2 * found.dof) ** 0.5

    true, *blind = map(significance, ("", PHRASE, "a", "g"))
    assert Shift.of("g").ln_mass < 0 < Shift.of("a").ln_mass
    assert blind == pytest.approx([true] * 3, abs=0.5)


def test_lensing_profiles_take_the_same_shift(public_data, default_workspace):
    overrides = [
        f"clusters.file={public_data}/des_y1/desY1a1.csv.gz",
        f"lensing.folder={public_data}/des_y1/lensing",
    ]
    true, hidden = both_ways("measurement/des_y1_lensing.ini", overrides)
    before, after = (fit("pipelines/mcclintock2019.ini", data) for data in (true, hidden))
    assert after[0] - before[0] == pytest.approx(SHIFT.ln_mass, abs=0.12)
    assert after[1] == pytest.approx(before[1], abs=0.12)


def command(*words, fails=False):
    words = [str(Path(sys.executable).with_name(words[0])), *words[1:]]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    said = done.stdout + done.stderr
    assert bool(done.returncode) == fails, said
    assert "herons" not in said
    return said


def test_every_output_says_that_it_is_blind(public_data, default_workspace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(default_workspace / "cache"))
    asked = [*sdss(public_data), f"blinding.phrase={PHRASE}", "output.file=blind.fits"]
    on_blind = ("-p", "clustercal.data_file=blind.fits")
    pipeline, chain = "pipelines/mass_richness.ini", "output/blind.txt"
    catalogue = sdss(public_data)[0].partition("=")[2]
    for words in (
        ("clustercal", "measure", "measurement/sdss_dr8_ngc.ini", "-p", *asked),
        ("cosmosis", pipeline, *on_blind, f"output.filename={chain}"),
        ("clustercal", "report", chain, "--output", "page"),
        ("clustercal", "masses", chain, catalogue, "--output", "masses.fits"),
    ):
        assert "BLIND" in command(*words)
    for path in (chain, "page/index.html", *Path("page/tables").iterdir()):
        assert "BLIND" in Path(path).read_text()
    assert json.loads(Path("page/summary.json").read_text())["blind"]
    assert Table.read("masses.fits")["M200M_BLIND"].all()
    assert not [x for x in Path().rglob("*") if x.is_file() and b"herons" in x.read_bytes()]

    refusal = command("cosmosis", "pipelines/joint_cosmology.ini", *on_blind, fails=True)
    assert "is not shifted with it" in refusal
    again = f"measure.clusters.file={catalogue}"
    study = ("clustercal", "study", "robustness", pipeline, "--output", "study")
    refusal = command(*study, *on_blind, again, fails=True)
    assert "would unblind it" in refusal
