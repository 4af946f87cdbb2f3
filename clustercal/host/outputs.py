"""Keep chains from being overwritten, or resumed with other inputs."""

import fcntl
import glob
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
from cosmosis import Inifile, LikelihoodPipeline, Sampler

from clustercal.data.dataset import BLIND_NOTICE
from clustercal.errors import InputError
from clustercal.files import split_paths
from clustercal.host.stage import own_options
from clustercal.inference import chains
from clustercal.plugins import digest, is_plugin
from clustercal.version import VERSION


def _hash(content: bytes) -> str:
    """Return a short hash, prefixed so that it never reads as a number."""
    return "sha-" + hashlib.sha256(content).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """Return a hash of a file's bytes."""
    return _hash(path.read_bytes())


def _digest(items: Iterable[object]) -> str:
    return _hash("\n".join(map(str, items)).encode())


def model_digest(pipeline: LikelihoodPipeline) -> str:
    """Return a hash of the modules, their options and the files that those name."""
    ini = pipeline.options
    model = [module.name + Path(module.filename).name for module in pipeline.modules]
    model.append(ini.get("pipeline", "likelihoods", fallback=""))
    for section in ["clustercal", *(module.name for module in pipeline.modules)]:
        for name in sorted(set(own_options(ini, section)) - {"file", "data_file", "overwrite"}):
            value = ini.get(section, name)
            if is_plugin(value):
                value = digest(value)
            elif name == "covariance_file" and section == "clustercal":
                value = "+".join(file_digest(Path(each)) for each in split_paths(value))
            elif len(value) < 255 and Path(value).is_file():  # A longer text is no file's name.
                value = file_digest(Path(value))
            model.append(f"{section}.{name}={value}")
    return _digest(model)


def fingerprint(pipeline: LikelihoodPipeline, sampler: type[Sampler], files: int) -> dict[str, str]:
    """Return a hash of each kind of input that must not change within a chain."""
    ini = pipeline.options
    walkers = ini.get(sampler.name, "walkers", fallback="")
    digests = [
        "+".join(file_digest(Path(each.file)) for each in pipeline.clustercal_setups),
        _digest((each, *map(float, each.limits)) for each in pipeline.parameters),
        _digest(each.prior for each in pipeline.varied_params),
        model_digest(pipeline),
        _digest([sampler.name, walkers, files, *pipeline.output_names()]),
    ]
    return dict(zip(chains.INPUTS, digests, strict=True))


def header(
    pipeline: LikelihoodPipeline, sampler: str, path: Path, folder: Path, rank: int = 0
) -> dict[str, object]:
    """Return what the chain at `path` says of itself, for a run in the working `folder`."""
    found: dict[str, object] = {
        "sampler": sampler,
        chains.FORMAT_KEY: chains.CHAIN_FORMAT,
        "clustercal_version": VERSION,
        "clustercal_workdir": os.path.relpath(folder, path.resolve().parent),
        chains.RANK_KEY: rank,
    }
    if pipeline.clustercal_setups[0].model.data.blind:
        found["clustercal_blind"] = BLIND_NOTICE
    return found


def lock_chain(path: Path, use_locks: bool) -> IO[bytes]:
    """Open the chain without emptying it, and hold it against other runs until it is closed.

    This flock is the run's only lock. CosmoSIS's lockf is lost whenever its process reads the
    file, and on NFS and macOS the two kinds block each other even within one process.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handle = path.open("ab")
        if use_locks:
            # A run without clustercal holds a lockf, which a flock does not see on a local disk.
            fcntl.lockf(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.lockf(handle, fcntl.LOCK_UN)
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(
            f"Another run is writing {path}. Wait for it or stop it, or choose another name with "
            "-p output.filename=NAME. Under mpirun, give cosmosis the --mpi flag."
        ) from None
    except OSError as error:
        raise InputError(
            f"{path} cannot be opened and locked ({error.strerror}). Set [output] filename to "
            "another folder, or [output] lock = F on a file system without locks."
        ) from error
    return handle


def keeps_state(sampler: type[Sampler] | Sampler) -> bool:
    """Say whether a sampler's work is in files of its own for long before its first row."""
    return bool(sampler.internal_resume) or sampler.name == "metropolis"


def clear_namesakes(name: Path, files: int, as_fits: bool, overwrite: bool, locks: bool) -> None:
    """Refuse, or on request remove, an earlier run's files that this run would not take over.

    Under MPI some samplers write NAME_1.txt and so on in place of NAME.txt. Left beside those of
    a run with other processes or another format, they would be read in its place.
    """
    mine = [chains.rank_path(name, rank + 1) for rank in range(files)] if files > 1 else [name]
    numbered = chains.numbered_paths(name) + chains.numbered_paths(name.with_suffix(".fits"))
    for path in (name, *numbered):
        text, fits = path.with_suffix(".txt"), path.with_suffix(".fits")
        found = [each for each in (text, fits) if each.is_file()]
        if found == [fits] and not as_fits:
            continue
        if found[:1] == [text] and text in mine:
            if as_fits and fits in found and not overwrite and not chains.is_fits_copy(fits, text):
                raise InputError(f"{fits} exists. Move it, or choose another [output] filename.")
            continue
        if not found or (text not in (name, *mine) and not chains.is_rank_file(found[0])):
            continue
        if not overwrite and any(each.stat().st_size for each in found):
            raise InputError(
                f"{found[0]} already holds a chain of this name, which this run cannot go on "
                "with: its processes or its format differ. Run again with -p output.filename=NAME "
                "to write another, or -p clustercal.overwrite=T runtime.resume=F to replace it."
            )
        with lock_chain(text, locks):
            _start_afresh(text)
            text.unlink()
            if as_fits:
                fits.unlink(missing_ok=True)


def prepare_chain(
    path: Path,
    pipeline: LikelihoodPipeline,
    sampler: type[Sampler],
    inputs: dict[str, str],
    resume: bool,
    overwrite: bool,
) -> bool:
    """Decide whether the run goes on from what `path` holds, and leave the file ready for that."""
    if not path.stat().st_size or (overwrite and not resume):
        return _start_afresh(path)
    with path.open("rb") as file:
        # A chain starts with its first column's name, even if it was killed before any row.
        if not re.match(rb"#\S+--", file.read(1000)):
            raise InputError(
                f"{path} exists and is not a chain. Move it, or choose another name with "
                "-p output.filename=NAME."
            )
    chain = chains.read_chain_file(path)
    if not len(chain.rows) and not (keeps_state(sampler) and _state_files(path)):
        return _start_afresh(path)
    can_resume = sampler.supports_resume or sampler.internal_resume
    if not (resume and can_resume):
        if overwrite:
            return _start_afresh(path)
        more = "-p runtime.resume=T to go on with it, " if can_resume else ""
        raise InputError(
            f"{path} already holds a chain. Run again with {more}-p output.filename=NAME "
            "to write another, or -p clustercal.overwrite=T to replace it."
        )
    changed = [chains.INPUTS[key] for key in inputs if chain.metadata.get(key) != inputs[key]]
    if not changed and (drift := _drift(chain, pipeline)) > chains.SAME_POSTERIOR:
        changed = [f"a module's code or inputs, so that the log posterior differs by {drift:.2g}"]
    if changed:
        raise InputError(
            f"{path} cannot be resumed, because these have changed: {'; '.join(changed)}. "
            "Restore them, or start a new chain with -p output.filename=NAME."
        )
    if sampler.internal_resume:
        return True
    whole = len(chain.rows) - len(chain.rows) % int(chain.metadata.get("walkers", 1))
    if not whole and not keeps_state(sampler):
        return _start_afresh(path)
    chains.keep_first_rows(path, whole)
    return True


def _drift(chain: chains.ChainFile, pipeline: LikelihoodPipeline) -> float:
    """Return how far the log posterior has moved at the last sample, which no hash can tell."""
    if "post" not in chain.columns or not np.isfinite(stored := chain.column("post")).any():
        return 0.0
    last = np.flatnonzero(np.isfinite(stored))[-1]
    return abs(pipeline.posterior(chain.rows[last, : pipeline.nvaried])[0] - stored[last])


def _state_files(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{glob.escape(path.stem)}.sampler_status*"))


def name_sampler_state(ini: Inifile, sampler: str, path: Path) -> None:
    """Have the compiled samplers keep their state beside the chain, so that they can resume."""
    state = f"{path.stem}.sampler_status"
    defaults: dict[str, dict[str, object]] = {
        "multinest": {"multinest_outfile_root": path.parent / f"{state}."},
        "polychord": {"polychord_outfile_root": state, "base_dir": path.parent},
    }
    for name, value in defaults.get(sampler, {}).items():
        if not ini.has_option(sampler, name):
            if not str(value).isascii():
                raise InputError(
                    f"{sampler} takes only ASCII paths, and {path} is not one. Start it from "
                    "within that folder, or choose another [output] filename."
                )
            ini.set(sampler, name, str(value).replace("%", "%%"))


def _start_afresh(path: Path) -> bool:
    """Remove the state and FITS copy of an earlier run, which would be taken for this one's."""
    for state in _state_files(path):
        if state.is_file():
            state.unlink()
    copy = path.with_suffix(".fits")
    if copy.is_file() and path.stat().st_size and chains.is_fits_copy(copy, path):
        copy.unlink()
    return False
