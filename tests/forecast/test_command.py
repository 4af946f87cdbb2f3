import json
import subprocess
import sys
from math import log

import pytest

from clustercal.cli import main
from clustercal.cosmology.universe import Cosmology
from clustercal.errors import InputError
from clustercal.forecast import CountsModel, paper, read_forecast, run
from clustercal.forecast.settings import COSMOLOGIES, SURVEYS


def printed(capsys, *arguments, **keywords):
    run(*arguments, as_json=True, **keywords)
    return json.loads(capsys.readouterr().out)


def test_a_cached_forecast_prints_json_alone_without_camb_or_matplotlib(capsys):
    expected = printed(capsys, "spt")
    script = (
        "import sys, clustercal.forecast as f; f.run('SPT', 'wmap3', as_json=True);"
        "assert not {'camb', 'astropy', 'matplotlib', 'scipy.interpolate'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    found = json.loads(done.stdout)
    for key in ("errors_fixed_r", "errors_free_r", "shift_over_sigma"):
        assert found[key] == pytest.approx(expected[key], rel=1e-6)
        assert {"omega_de", "w", "ln_m_bias", "var_ln_m"} <= set(found[key])
        assert ("r" in found[key]) == (key == "errors_free_r")


def test_output_holds_the_table_the_json_and_a_figure(capsys, tmp_path):
    run("SPT", scatter=0.1, r=-0.5, output=str(tmp_path / "out"))
    table = capsys.readouterr().out
    assert "cannot be trusted" in table
    assert (tmp_path / "out/counts.txt").read_text() == table
    error = json.loads((tmp_path / "out/counts.json").read_text())["errors_fixed_r"]["w"]
    assert f"{error:.3g}" in table
    assert (tmp_path / "out/dark_energy.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "out/dark_energy.pdf").read_bytes().startswith(b"%PDF")


def test_the_papers_table_and_figures_are_written(capsys, tmp_path, monkeypatch):
    # One cosmology for both saves five runs of CAMB, and one survey most of Fig. 4.
    monkeypatch.setattr(
        paper, "read_forecast", lambda s, _=None, *rest: read_forecast(s, None, *rest)
    )
    shift_map = paper.shift_map
    monkeypatch.setattr(paper, "shift_map", lambda _, *plane: shift_map("SDSS", *plane))
    assert main(["forecast", "--paper", str(tmp_path)]) == 0
    figures = {f"figure_{n}.{kind}" for n in range(1, 6) for kind in ("png", "pdf")}
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"table_3.md", *figures}
    assert paper.table_3() in capsys.readouterr().out


def test_edited_copies_equal_overrides(tmp_path):
    survey, cosmology = tmp_path / "mine.ini", tmp_path / "universe.ini"
    survey.write_text((SURVEYS / "des.ini").read_text().replace("area = 5000", "area = 100"))
    cosmology.write_text((COSMOLOGIES / "planck.ini").read_text().replace("w = -1", "w = -0.9"))
    edited, fiducial = read_forecast(str(survey), str(cosmology))
    overridden = read_forecast("des", "Planck", overrides=["survey.area=100", "Cosmology.w=-0.9"])
    assert (edited.cells, fiducial) == (overridden[0].cells, overridden[1])
    assert (edited.cells, fiducial.w, fiducial.h0) == pytest.approx((10, -0.9, 0.6774), rel=1e-4)


def test_the_papers_names_are_translated_both_ways():
    model = CountsModel(*read_forecast("SPT"))
    omega_m, h0 = 0.24, (0.128 / 0.24) ** 0.5
    expected = Cosmology(omega_m, h0, 0.0223 / h0**2, 0.958, 4.53e-5**2, mnu=0)
    assert vars(model.fiducial) == pytest.approx(vars(expected), rel=1e-12, abs=0)
    typed = [0.76, -1, log(4.53e-5), 0.958, log(0.0223), log(0.128)]
    assert list(model.truth.values())[:6] == pytest.approx(typed, rel=1e-12)


def test_a_users_secondary_bias_replaces_wechslers(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("def rising(c, mass_ratio):\n    return 1 + 0.1 * c\n")
    model = CountsModel(*read_forecast("SPT", overrides=[f"assembly_bias.function={path}:rising"]))
    assert (model.cells(model.truth).bias > model.cells({**model.truth, "r": 0}).bias).all()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"survey": "DESS"}, "Did you mean DES"),
        ({"cosmology": "planc"}, "Did you mean PLANCK"),
        ({"r": 1.5}, "r = 1.5. Give a value from -1 to 1"),
        ({"scatter": 0.0}, "scatter = 0. Give a value from 0.025"),
        ({"scatter": float("nan")}, "not a number"),
        ({"overrides": ["survey.aera=1"]}, "Did you mean area"),
        ({"overrides": ["survey.z_max=1.05"]}, "10.5 slices"),
        ({"overrides": ["survey.area=5"]}, "cell_area exceeds area"),
        ({"overrides": ["observed_mass.log10_edges=1e14 1e15"]}, "between 12 and 15.5"),
        ({"overrides": ["observed_mass.log10_edges=14 13.5"]}, "rising"),
        ({"overrides": ["observed_mass.scatter_evolution=3"]}, "scatter to 4"),
        ({"overrides": ["richness.edges=20 30"]}, "give one of"),
        ({"overrides": ["cosmology.delta_zeta=2e-9"]}, "delta_zeta = 2e-09"),
        ({"overrides": ["halos.bias=tinker"]}, "Did you mean tinker10"),
        ({"overrides": ["priors.ln_mbias=0.1"]}, "Did you mean ln_m_bias"),
        ({"overrides": ["priors.w=-1"]}, "or 0 to fix"),
        ({"overrides": ["assembly_bias.function=absent.py:f"]}, "cannot read .*absent.py"),
        ({"overrides": ["observed_mass.log10_edges=14 15", "survey.z_max=0.1"]}, "cannot measure"),
        ({"overrides": ["observed_mass.log10_edges=15.5 16", "survey.area=10"]}, "clusters. Lower"),
    ],
)
def test_bad_input_is_refused_with_its_cure(capsys, keywords, message):
    with pytest.raises(InputError, match=message):
        run(**{"survey": "DES", **keywords})
    assert not capsys.readouterr().out


def test_the_papers_figures_take_no_other_option(capsys, tmp_path):
    assert main(["forecast", "--paper", str(tmp_path), "--r", "0"]) == 1
    assert "Remove the other options" in capsys.readouterr().err
