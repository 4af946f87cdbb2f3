import fcntl
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

from clustercal import read_chains, read_datavector, write_datavector
from clustercal.errors import InputError
from clustercal.host.chains import chain_posterior
from clustercal.host.outputs import lock_chain
from clustercal.inference.chains import read_chain_file
from tests.pipelines import NUISANCE, SHORT, add_module, command, edit, run

pytestmark = pytest.mark.usefixtures("workspace")
CHAIN = Path("output/sdss_dr8_emcee.txt")
RESUME = {"runtime.resume": "T", "emcee.samples": 8}


def test_a_finished_chain_is_replaced_only_on_request():
    run(SHORT)
    before = CHAIN.read_bytes()
    with pytest.raises(InputError, match=r"resume=T.*filename=NAME.*overwrite=T"):
        run(SHORT)
    assert CHAIN.read_bytes() == before
    first = read_chain_file(CHAIN).rows
    run({"emcee.samples": 3, "clustercal.overwrite": "T"})
    assert np.array_equal(read_chain_file(CHAIN).rows, first[: 3 * 32])  # The seed repeats it.


@pytest.mark.parametrize("text", ["mine", "# Notes\n# To do\n", "1 2\n3 4\n"])
def test_a_file_that_is_no_chain_is_not_replaced(text):
    Path("notes.txt").write_text(text)
    with pytest.raises(InputError, match="is not a chain"):
        run(SHORT | {"output.filename": "notes.txt"})
    assert Path("notes.txt").read_text() == text


def test_the_output_is_named_for_the_pipeline_and_sampler():
    shutil.copy("pipelines/sdss_dr8.ini", "mine.ini")
    run(SHORT | {"runtime.sampler": "maxlike emcee"}, NUISANCE, "mine.ini")
    assert {each.name for each in Path("output").iterdir()} == {
        "mine_emcee.txt",
        "mine_emcee.maxlike.txt",
    }


def test_reaching_the_cap_is_said_and_recorded(capfd, caplog):
    run(SHORT)
    assert "NOT CONVERGED at the cap of 5 steps" in "".join(capfd.readouterr()) + caplog.text
    assert not read_chains([CHAIN])[0].converged


@pytest.mark.parametrize("kept", [0.0, 0.01, 0.1, 0.5, 0.77, 0.9999, 1.0])
def test_resume_keeps_every_whole_ensemble_wherever_the_file_ends(kept):
    run(SHORT)
    whole = CHAIN.read_bytes()
    CHAIN.write_bytes(whole[: int(kept * len(whole))])
    before = read_chain_file(CHAIN).rows
    saved = len(before) // 32 * 32
    run(RESUME)
    after = read_chain_file(CHAIN).rows
    assert after.shape == (8 * 32, 12)
    assert np.array_equal(after[:saved].ravel(), before[:saved].ravel())
    assert CHAIN.read_text().count("#complete") == CHAIN.read_text().count("#sampler=") == 1


def other_data():
    data = read_datavector("data/sdss_dr8_ngc.fits")
    data.wtheta.w[0] += 0.01
    write_datavector("data/sdss_dr8_ngc.fits", data)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (other_data, "data vector"),
        (lambda: edit("priors/table1.ini", "0.0 0.06", "0.0 0.03"), "priors"),
        (lambda: edit("values/sdss_dr8.ini", "-20.0", "-10.0"), "parameters"),
        (lambda: edit("values/planck2015.ini", "0.066", "0.05"), "parameters"),
        (lambda: edit("pipelines/common.ini", "rsd = T", "rsd = F"), "options"),
        (lambda: edit("pipelines/common.ini", "[emcee]", "[emcee]\nwalkers = 40"), "walkers"),
    ],
)
def test_resume_refuses_changed_inputs(change, named):
    run(SHORT)
    before = CHAIN.read_bytes()
    change()
    with pytest.raises(InputError, match=f"cannot be resumed.*{named}"):
        run(RESUME)
    assert CHAIN.read_bytes() == before


def test_resume_refuses_a_module_whose_code_now_gives_another_posterior():
    theirs = add_module("edited", "block['likelihoods', 'x_like'] = -1.0")
    run(SHORT | theirs)
    before = CHAIN.read_bytes()
    edit("edited.py", "-1.0", "-30.0")
    del sys.modules["edited"]
    with pytest.raises(InputError, match=r"cannot be resumed.*differs by 29"):
        run(RESUME | theirs)
    assert CHAIN.read_bytes() == before
    edit("edited.py", "-30.0", "-1.0  # as it was")
    del sys.modules["edited"]
    assert run(RESUME | theirs) == 0


def test_a_live_chain_is_safe_and_resumes_after_kill_9():
    with subprocess.Popen(command({}), stdout=subprocess.DEVNULL) as live:
        try:
            while not CHAIN.exists() or CHAIN.stat().st_size < 100_000:
                assert live.poll() is None
                time.sleep(0.05)
            for options in ({"clustercal.overwrite": "T"}, RESUME):
                with pytest.raises(InputError, match="Another run is writing"):
                    run(options)
        finally:
            live.kill()
    before = read_chain_file(CHAIN).rows
    steps = len(before) // 32
    run(RESUME | {"emcee.samples": steps + 2})
    after = read_chain_file(CHAIN).rows
    assert len(after) == (steps + 2) * 32
    assert np.array_equal(after[: steps * 32], before[: steps * 32])


def test_ctrl_c_says_how_to_go_on():
    module = add_module("stops", "if state['calls'] == 200: raise KeyboardInterrupt")
    with pytest.raises(InputError, match=r"Interrupted.*runtime\.resume=T"):
        run(module)


def test_a_chain_of_a_newer_format_is_refused():
    run(SHORT)
    edit(CHAIN, "clustercal_chain_format=2", "clustercal_chain_format=3")
    with pytest.raises(InputError, match="newer clustercal"):
        read_chains([CHAIN])


@pytest.mark.parametrize(
    ("option", "name"),
    [
        ({"output.format": "fits"}, "output/sdss_dr8_emcee.fits"),
        ({"output.delimiter": ","}, CHAIN),
        ({"output.filename": "müller/a 1.txt"}, "müller/a 1.txt"),
        ({"pipeline.priors": "my priors/table 1.ini"}, CHAIN),
    ],
)
def test_other_formats_and_paths_hold_the_same_chain_and_resume(option, name):
    Path("my priors").mkdir()
    shutil.copy("priors/table1.ini", "my priors/table 1.ini")
    for options in (option, {"output.filename": "plain.txt"}):
        run(SHORT | options)
        run(RESUME | options)
    [chain], [plain] = read_chains([name]), read_chains(["plain.txt"])
    assert chain.file.columns == plain.file.columns
    assert np.array_equal(chain.file.rows, plain.file.rows)
    assert np.allclose(
        chain_posterior(chain.file).log_posterior(chain.samples), chain.log_posterior
    )


def test_a_fits_chain_is_a_plain_table_and_is_replaced_only_on_request():
    as_fits, path = SHORT | {"output.format": "fits"}, CHAIN.with_suffix(".fits")
    run(as_fits)
    table = Table.read(path, hdu=1)
    assert np.array_equal(table["post"], read_chain_file(CHAIN).column("post"))
    assert (table.meta["SAMPLER"], table.meta["WALKERS"]) == ("emcee", 32)
    CHAIN.unlink()
    with pytest.raises(InputError, match="already holds"):
        run(as_fits)
    run(as_fits | {"clustercal.overwrite": "T", "emcee.samples": 2})
    assert len(read_chain_file(path).rows) == 64
    run(SHORT | {"clustercal.overwrite": "T"})
    assert not path.exists()


def test_a_stock_sampler_resumes_a_chain_with_commas():
    options = {"runtime.sampler": "apriori", "output.delimiter": ",", "runtime.resume": "T"}
    for count in (100, 200):
        run(options | {"apriori.nsample": count})
    assert len(read_chain_file(Path("output/sdss_dr8_apriori.txt")).rows) == 200


TUNING = {"samples": 400, "nsteps": 100, "tuning_grace": 100, "tuning_end": 300}
METROPOLIS = {"runtime.sampler": "metropolis"} | {f"metropolis.{k}": v for k, v in TUNING.items()}


def test_metropolis_stopped_while_tuning_goes_on():
    body = "open('calls', 'a').write('.')\nif state['calls'] == 250: raise MemoryError"
    options = METROPOLIS | add_module("dies", body)
    with pytest.raises(SystemExit):
        run(options, NUISANCE)
    with pytest.raises(InputError, match="resume=T"):
        run(options, NUISANCE)
    Path("calls").unlink()
    run(options | {"runtime.resume": "T"}, NUISANCE)
    assert len(Path("calls").read_text()) < 210
    assert len(read_chains(["output/sdss_dr8_metropolis.txt"])[0].file.rows) == 100


def test_a_serial_chain_is_not_read_in_place_of_a_later_mpi_run_of_version_0_1():
    run(METROPOLIS | {"output.filename": "chain.txt"}, NUISANCE)
    for rank in (1, 2):
        shutil.copy("chain.txt", f"chain_{rank}.txt")
    assert len(read_chains(["chain.txt"])) == 1
    run(METROPOLIS | {"output.filename": "chain.txt", "clustercal.overwrite": "T"}, NUISANCE)
    edit("chain_1.txt", "#timestamp=2", "#timestamp=3")  # The user's own copies have survived.
    with pytest.raises(InputError, match="older than the MPI run"):
        read_chains(["chain.txt"])


@pytest.mark.skipif(not hasattr(fcntl, "F_OFD_SETLK"), reason="needs Linux's open-file locks")
def test_a_run_holds_one_lock_where_flock_is_a_lock_on_bytes_as_on_nfs(monkeypatch):
    def whole_file_lock(file, _):
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))

    monkeypatch.setattr(fcntl, "flock", whole_file_lock)
    assert run(SHORT) == 0
    with lock_chain(CHAIN, use_locks=True):
        before = CHAIN.read_bytes()  # This would drop a lockf.
        with pytest.raises(InputError, match="Another run is writing"):
            run(RESUME)
    assert CHAIN.read_bytes() == before
    assert run(RESUME) == 0
