import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from clustercal import InputError, read_chains
from tests.pipelines import MPIRUN, SDSS, SHORT, add_module, command, run

pytestmark = pytest.mark.usefixtures("workspace")
needs_mpi = pytest.mark.skipif(not MPIRUN.exists(), reason="no mpirun in this environment")
FIRST = "{} matter_w mass_richness wtheta_like"
ON_RANK_1 = "from mpi4py import MPI\nif MPI.COMM_WORLD.rank == 1{}: raise KeyError('rank one')"


def mpirun(options):
    arguments = [MPIRUN, "-n", "2", *command(SHORT | options), "--mpi"]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=200)


@needs_mpi
def test_two_ranks_give_the_serial_chain(monkeypatch):
    # The ranks run another's module point by point, and so have no guide.
    monkeypatch.setattr("clustercal.inference.fitting.GUIDED_SIZES", ())
    result = mpirun({"output.filename": "mpi.txt"} | add_module("idle", "pass"))
    assert result.returncode == 0, result.stderr
    run(SHORT | {"output.filename": "serial.txt"})
    np.testing.assert_allclose(np.loadtxt("mpi.txt"), np.loadtxt("serial.txt"), 1e-7)


@needs_mpi
def test_metropolis_ranks_are_read_as_one_chain_and_never_mixed_with_a_serial_run():
    settings = {"samples": 300, "nsteps": 100, "tuning_frequency": -1}
    options = {"runtime.sampler": "metropolis"} | {
        f"metropolis.{k}": v for k, v in settings.items()
    }
    name, overwrite = Path("output/sdss_dr8_metropolis.txt"), {"clustercal.overwrite": "T"}
    run(options)
    result = mpirun(options | overwrite)
    assert result.returncode == 0, result.stderr
    [chain] = read_chains([name])
    assert chain.file.path.name == "sdss_dr8_metropolis_1.txt"
    assert len(chain.samples) >= 300
    assert not chain.converged
    with pytest.raises(InputError, match=r"metropolis_1\.txt already holds"):
        run(options)
    run(options | overwrite)
    assert list(name.parent.glob("*.txt")) == [name]


@needs_mpi
@pytest.mark.parametrize("stage", ["setup", "execute"])
def test_an_error_on_one_rank_ends_the_job(stage):
    if stage == "setup":
        faulty = add_module("faulty", "pass", ON_RANK_1.format(""), FIRST)
    else:
        faulty = add_module("faulty", ON_RANK_1.format(" and state['calls'] > 20"))
    result = mpirun(faulty)
    assert result.returncode != 0
    assert "rank one" in result.stderr


def test_smp_is_refused_in_favour_of_mpi(workspace):
    result = subprocess.run([*command(SHORT), "--smp", "2"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "mpirun -n 2 cosmosis --mpi" in result.stdout
    assert not (workspace / "output").exists()


@needs_mpi
def test_the_slurm_script_ends_if_one_rank_cannot_import_an_earlier_module():
    Path("early.py").write_text(ON_RANK_1.format("") + "\ndef execute(block): return 0\n")
    options = [f"early.file={Path.cwd()}/early.py", "pipeline.modules=" + FIRST.format("early")]
    environment = {"SLURM_NTASKS": "2", "PATH": f"{MPIRUN.parent}:{os.environ['PATH']}"}
    result = subprocess.run(
        ["bash", "pipelines/slurm.sh", SDSS, *options],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode != 0
    assert "rank one" in result.stderr
