"""Measure from a config file."""

import os
from collections.abc import Sequence
from pathlib import Path

from clustercal.catalogs.tables import has_keyword
from clustercal.config import read_config
from clustercal.data import DataSet
from clustercal.data.earlier import replace_datavector
from clustercal.data.export import write_sacc
from clustercal.errors import InputError
from clustercal.measure.core import measure_catalogue
from clustercal.measure.inputs import read_inputs
from clustercal.measure.mpi import mpi_job
from clustercal.measure.settings import Settings, read_settings
from clustercal.measure.summary import summary


def measure(config_path: str | Path, overrides: Sequence[str] = ()) -> DataSet:
    """Return the data vector of a config, with overrides ``section.key=value``. Write nothing."""
    settings = read_settings(read_config(config_path, overrides))
    return measure_catalogue(read_inputs(settings), settings)


def run(config_path: str | Path, overrides: Sequence[str] = ()) -> None:
    """Measure, write the data vector and print a summary, on all ranks if started by mpirun."""
    with mpi_job() as comm:
        settings = read_settings(read_config(config_path, overrides))
        _check_outputs(settings, Path(config_path))
        data = measure_catalogue(read_inputs(settings), settings, comm=comm)
        if comm is None or comm.rank == 0:
            output = settings.output
            kept = replace_datavector(output.file, data)
            print(summary(data), f"Wrote {output.file}", sep="\n")
            if kept:
                print(f"The data vector that it replaced is kept as {kept}")
            if output.sacc:
                write_sacc(output.sacc, data)
                print(f"Wrote {output.sacc}")


def _check_outputs(settings: Settings, config_path: Path) -> None:
    """Refuse, before any work, an output that would destroy something or cannot be written."""
    output = settings.output
    taken = {path.resolve() for path in (config_path, *settings.input_files)}
    for key, path, mark in (("file", output.file, "CLCALFMT"), ("sacc", output.sacc, "SACCFVER")):
        if path is None:
            continue
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        if path.resolve() in taken:
            fault = "is also another file of this measurement, and would be overwritten"
        elif path.is_dir():
            fault = "is a folder"
        elif not (folder.is_dir() and os.access(folder, os.W_OK)):
            fault = f"cannot be written in {folder}"
        elif path.exists() and path.stat().st_size and not has_keyword(path, mark):
            fault = "exists and is not a data vector, so it will not be overwritten"
        else:
            taken.add(path.resolve())
            continue
        raise InputError(f"[output] {key} = {path} {fault}. Choose another name.")
