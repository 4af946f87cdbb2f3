import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from cosmosis import Inifile

from clustercal import Model, load_pipeline
from clustercal.cli import main
from clustercal.data import read_datavector, write_datavector
from clustercal.data.samples import Proxy
from clustercal.files import shipped_root
from clustercal.host.pipeline import set_up
from clustercal.workspace import init
from tests.builders import in_unit


@pytest.mark.parametrize(("name", "free", "low"), [("sdss_dr8_ngc", 6, 0), ("mock_sdss", 8, 2)])
def test_init_matches_the_values_to_the_bins_of_the_data(tmp_path, monkeypatch, name, free, low):
    monkeypatch.chdir(shipped_root())
    usual = load_pipeline("pipelines/sdss_dr8.ini").names
    monkeypatch.chdir(tmp_path)
    Path("my 100% data.fits").write_bytes((shipped_root() / f"data/{name}.fits").read_bytes())
    assert main(["init", "fit here", "--data", "my 100% data.fits"]) == 0
    Path("my 100% data.fits").unlink()
    monkeypatch.chdir(Path("fit here").rename("müller"))
    expected = {
        "free_bias": free,
        "bias_richness": 3 + low,
        "baxter2016": 10 + low,
        "sdss_dr8": len(usual) + low - (name == "mock_sdss"),  # No spectra, so no centre_bias.
    }
    for pipeline, count in expected.items():
        posterior = load_pipeline(f"pipelines/{pipeline}.ini")
        assert (len(posterior.names), len(posterior.data.samples)) == (count, free)


def test_init_runs_twice_but_never_replaces_an_edited_file(default_workspace, capsys):
    assert main(["init", "."]) == 0
    Path("priors/table1.ini").write_text("mine")
    Path("values/table1.ini").unlink()
    assert main(["init", "."]) == 1
    assert "priors/table1.ini exists and differs" in capsys.readouterr().err
    assert Path("priors/table1.ini").read_text() == "mine"
    assert not Path("values/table1.ini").exists()


def test_help_imports_nothing_heavy():
    code = "import sys, clustercal.cli; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_init_writes_no_path_of_this_machine(tmp_path):
    assert main(["init", str(tmp_path), "--data", str(shipped_root() / "data/mock_sdss.fits")]) == 0
    texts = [path.read_text() for kind in ("ini", "py") for path in tmp_path.rglob(f"*.{kind}")]
    assert not any(str(each) in text for each in (tmp_path, shipped_root()) for text in texts)


def test_a_command_finishes_quietly_when_its_reader_has_left():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "clustercal", "root"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_catalogue_of_poor_clusters_alone_gets_a_folder_that_weighs_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = read_datavector(shipped_root() / "data/sdss_dr8_ngc.fits")
    write_datavector("poor.fits", replace(in_unit(data, 0.4), proxy=Proxy(14)))
    assert main(["init", ".", "--data", "poor.fits"]) == 0
    assert not load_pipeline("pipelines/mass_richness.ini").model.population.free


@pytest.mark.parametrize("share", [0.0, 0.6])
def test_init_frees_centre_bias_for_spectra_that_calibrate_no_errors(tmp_path, share):
    data = read_datavector(shipped_root() / "data/sdss_dr8_ngc.fits")
    errors = data.line_of_sight.redshifts
    errors = replace(errors, spectra=0, spec_fraction=0 * errors.spec_fraction + share)
    data = replace(data, line_of_sight=replace(data.line_of_sight, redshifts=errors))
    write_datavector(tmp_path / "best.fits", data)
    assert main(["init", str(tmp_path / "fit"), "--data", str(tmp_path / "best.fits")]) == 0
    priors = (tmp_path / "fit/priors/mass_richness.ini").read_text()
    assert "unclustered = gaussian 0.0 0.025" in priors
    assert ("centre_bias = gaussian" in priors) == (share > 0)


def test_init_fixes_the_named_cosmology_in_every_pipeline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["init", ".", "--cosmology", "H0=0.71", "mnu=0", "sigma_8=0.75", "wa=-0.1"]) == 0
    for path in Path("values").iterdir():
        section = dict(Inifile(str(path)).items("cosmological_parameters"))
        assert [float(section[x]) for x in ("h0", "mnu", "sigma_8", "wa")] == [0.71, 0, 0.75, -0.1]
        assert "a_s" not in section
    assert "h0" not in Path("values/mass_richness.ini").read_text()
    assert "omega_m = 0.3089\n" in Path("values/planck2015.ini").read_text()
    varied = set_up("pipelines/des_y1.ini").varied_params
    assert [x.name for x in varied if x.section.startswith("cosmo")] == ["omega_m", "n_s"]
    assert not any("h0 =" in path.read_text() for path in Path("priors").iterdir())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("sigma8=0.8", "sigma_8"),
        ("h0=70", "from 0.2 to 1.5"),
        ("h0", "as in h0=0.6774"),
        ("w=nan", "give one number"),
        ("h0=0.7 H0=0.6", "twice"),
        ("a_s=2e-9 sigma_8=0.8", "both a_s and sigma_8"),
        ("omega_m=0.04", "no cold dark matter"),
    ],
)
def test_init_refuses_a_bad_cosmology_and_writes_nothing(tmp_path, capsys, given, message):
    assert main(["init", str(tmp_path), "--cosmology", *given.split()]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_range_of_the_mass_follows_the_bias_of_groups(tmp_path):
    data = read_datavector(shipped_root() / "data/sdss_dr8_ngc.fits")
    bias = Model(data).clusters({"mass_richness.ln_a": 29.8}).bias
    factors = replace(data.line_of_sight.factors, bias=bias)
    groups = replace(data, line_of_sight=replace(data.line_of_sight, factors=factors))
    write_datavector(tmp_path / "groups.fits", groups)
    init(tmp_path, tmp_path / "groups.fits")
    line = re.search(r"(?m)^ln_a = (.*)", (tmp_path / "values/mass_richness.ini").read_text())
    low, start, high = map(float, line[1].split())
    assert low <= 28
    assert high >= 32
    assert start == pytest.approx(29.8, abs=0.4)


def test_init_names_the_pipelines_that_it_leaves_out_under_their_reason(monkeypatch, capsys):
    left_out = {
        Path("pipelines/a.ini"): "No lensing. Measure it.",
        Path("pipelines/b.ini"): "For redMaPPer.",
        Path("pipelines/c.ini"): "No lensing. Or give a table.",
    }
    monkeypatch.setattr("clustercal.workspace.init", lambda *_, **__: left_out)
    assert main(["init", str(shipped_root())]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:-1] == ["Left out 3 pipelines:", "  No lensing: a, c", "  For redMaPPer: b"]
