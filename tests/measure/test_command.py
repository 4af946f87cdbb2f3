import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

from clustercal.data import read_datavector
from clustercal.data.files import earlier_versions
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.measure import measure, run


def test_run_writes_the_measurement_and_logs_its_cuts(config, toy, capsys):
    overrides = ["clusters.cuts=ID >= 100", "output.file=new/w.fits", "output.sacc=new/w.sacc"]
    run(config, overrides)
    data = read_datavector("new/w.fits")
    expected = toy.measure(clusters=toy.clusters.select(np.arange(100, 2000)))
    np.testing.assert_allclose(data.wtheta.w, expected.wtheta.w, atol=1e-10)
    assert "cuts = ID >= 100" in data.config
    assert "Dropped: 100 clusters fail ID >= 100" in capsys.readouterr().out
    assert b"100 clusters fail ID >= 100" in Path("new/w.fits").read_bytes()[:5760]
    run(config, [*overrides, "output.origin=again"])
    assert read_datavector("new/replaced/w.1.sacc").origin == data.origin


def test_a_data_vector_is_kept_when_a_different_one_replaces_it(config, capsys):
    path, versions = Path("w.fits"), []
    for origin in ("first", "first", "second", "first", "third"):
        run(config, [f"output.file={path}", f"output.origin={origin}"])
        versions.append(path.read_bytes())
    assert [each.read_bytes() for each in earlier_versions(path)] == versions[1:3]
    kept = re.findall("is kept as (.*)", capsys.readouterr().out)
    assert kept == [f"replaced/w.{number}.fits" for number in (1, 2, 1)]


@pytest.mark.parametrize("output", ["clusters.fits", "./link.fits", "toy.ini", "notes.txt", "."])
def test_the_output_never_replaces_another_file(config, output):
    Path("link.fits").symlink_to("randoms.fits")
    Path("notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(InputError, match="Choose another name"):
        run(config, [f"output.file={output}"])
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_another_codes_sacc_file_is_never_replaced(config):
    import sacc

    file = sacc.Sacc()
    file.add_tracer("survey", "mine", 100.0)
    file.save_fits("mine.sacc")
    with pytest.raises(InputError, match="not a data vector of clustercal's"):
        run(config, ["output.sacc=mine.sacc"])


def test_members_give_delta_for_splits_nodes_and_the_sz_sample(config, toy):
    rng, clusters = np.random.default_rng(0), toy.clusters
    delta = rng.normal(0, 0.1, len(clusters))
    radius = 0.3 * clusters.richness**0.2 * (1 + delta)
    members = {"ID": np.tile(np.arange(2000), 2), "R": np.append(radius / 2, 1.5 * radius)}
    Table(members | {"P": np.full(4000, 0.7)}).write("members.fits")
    sz = clusters.select(delta > 0.15)
    Table({"RA": np.degrees(sz.ra), "DEC": np.degrees(sz.dec), "REDSHIFT": sz.z}).write("sz.csv")
    overrides = ["members.file=members.fits", "sz.file=sz.csv", "sz.radius=0.5", "bins.split=delta"]
    overrides += ["bins.split_quantiles=2", "bins.richness=20 inf"]
    data = measure(config, overrides)
    assert [sample.name for sample in data.samples] == [
        "z1_r1_s1",
        "z1_r1_s2",
        "z2_r1_s1",
        "z2_r1_s2",
    ]
    half_normal = 0.1 * np.sqrt(2 / np.pi) * np.array([-1, 1, -1, 1])
    assert [s.nodes.delta.sum() for s in data.samples] == pytest.approx(half_normal, abs=0.008)
    matched = data.survey.sz_delta
    assert (matched.count, data.survey.delta.counts.sum()) == (len(sz), 2000)
    assert matched.mean == pytest.approx(delta[delta > 0.15].mean(), abs=0.008)
    assert matched.error == pytest.approx(delta[delta > 0.15].std() / len(sz) ** 0.5, rel=0.15)
    with pytest.raises(InputError, match="needs each cluster's Delta"):
        measure(config, overrides[1:])
    with pytest.raises(InputError, match=r"no members.* row 1 of clusters\.fits"):
        measure(config, [*overrides, "members.cuts=ID > 0"])


def test_samples_can_be_split_by_any_column(config):
    data = measure(config, ["bins.split=id", "bins.split_edges=0 500 1500", "bins.richness=20 inf"])
    assert [sum(s.count for s in data.samples if s.split_index == k) for k in (0, 1)] == [500, 1000]
    assert (data.survey.split, data.samples[1].split_range) == ("id", (500, 1500))


def test_two_mpi_ranks_write_the_same_file(config, capsys):
    pytest.importorskip("mpi4py")
    if not (mpirun := shutil.which("mpirun", path=Path(sys.executable).parent)):
        pytest.skip("needs mpirun")
    Path(config).write_text(Path(config).read_text().replace("method = jackknife", ""))
    run(config)
    assert "analytic covariance for all of them" in capsys.readouterr().out
    alone = Path("wtheta.fits").read_bytes()
    Path("wtheta.fits").unlink()
    command = [
        mpirun,
        "-n",
        "2",
        sys.executable,
        shipped_root() / "measurement/measure_wtheta.py",
        config,
    ]
    environment = os.environ | {"PYTHONPATH": str(shipped_root())}
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert done.stdout.count("Wrote wtheta.fits") == 1, done.stderr
    assert Path("wtheta.fits").read_bytes() == alone
