"""A chain and its pipeline: write one that was sampled from Python, and rebuild its posterior."""

import contextlib
import io
import os
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from cosmosis import Inifile
from cosmosis.runtime.parameter import Parameter

from clustercal.data.files import earlier_versions
from clustercal.errors import InputError, log
from clustercal.files import atomic_path, split_paths
from clustercal.host import outputs
from clustercal.host.pipeline import Origin, PipelinePosterior, build_posterior, ini_text
from clustercal.inference.chains import FORMAT_KEY, MODEL_KEY, Chain, ChainFile
from clustercal.inference.posterior import Settings


def _lasting_data(origin: Origin, path: Path, overwrite: bool) -> list[Path]:
    """Return the data files, after writing beside the chain any that have gone or changed."""
    files = []
    for number, (file, content) in enumerate(origin.data.items(), 1):
        if not (file.is_file() and file.read_bytes() == content):
            file = path.resolve().with_name(f"{path.stem}_data{number}{file.suffix}")
            if file.exists() and file.read_bytes() != content and not overwrite:
                raise InputError(f"{file} exists. Choose another name, or give overwrite=True.")
            with atomic_path(file) as scratch:
                scratch.write_bytes(content)
        files.append(file)
    return files


def write_chain(path: str | Path, chain: Chain, *, overwrite: bool = False) -> Path:
    """Save a chain from `sample`, for `write_report`, `plots` and the commands that read chains.

    The file is CosmoSIS's text, with burn-in, and with the pipeline in its header. Data that were
    given as a `DataSet`, or whose file has changed since, are saved beside it as NAME_data1.fits.

    Parameters
    ----------
    path
        A name that ends in .txt.
    chain
        What `sample` returned.
    overwrite
        Whether to replace an existing file.

    Examples
    --------
    >>> posterior = clustercal.load_pipeline("pipelines/sdss_dr8.ini")
    >>> chain = clustercal.sample(posterior, max_steps=5, progress=False)
    >>> clustercal.write_chain("output/short.txt", chain).name
    'short.txt'
    """
    path, run = Path(path), chain.run
    if run is None:
        raise InputError("Only a chain from `sample` can be written. Copy the file of any other.")
    if path.suffix != ".txt":
        raise InputError(f"{path}: the chain is written as text. End its name in .txt.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or give overwrite=True.")
    if not isinstance(run.posterior, PipelinePosterior) or not (origin := run.posterior.origin):
        raise InputError(
            "A chain's file records its pipeline, and this posterior has none. Sample one from "
            "`load_pipeline`, or save `chain.samples` with NumPy."
        )
    pipeline = run.posterior.pipeline
    files = [os.path.relpath(x, origin.folder) for x in _lasting_data(origin, path, overwrite)]
    params = Inifile(io.StringIO(origin.inis["params"]))
    root = os.path.relpath(params.get("runtime", "root"), origin.folder)
    params.set("clustercal", "data_file", " ".join(files).replace("%", "%%"))
    params.set("runtime", "root", root.replace("%", "%%"))
    params.set("runtime", "sampler", "emcee")
    metadata = outputs.header(pipeline, "emcee", path, origin.folder) | origin.digests
    metadata |= {"n_varied": len(chain.names), "walkers": run.rows.shape[1], "seed": run.seed}
    metadata["timestamp"] = datetime.now().isoformat()
    lines = ["\t".join([*pipeline.output_names(), "prior", "post"])]
    lines += [f"{key}={value}" for key, value in metadata.items()]
    for part, text in (origin.inis | {"params": ini_text(params)}).items():
        inside = [f"START_OF_{part.upper()}_INI", *text.splitlines(), f"END_OF_{part.upper()}_INI"]
        lines += [f"# {line}" for line in inside]
    rows = run.rows.reshape(-1, run.rows.shape[-1])
    table = np.c_[run.positions.reshape(len(rows), -1), rows[:, 2:], rows[:, [1, 0]]]
    burn_in = len(rows) - len(chain.samples)
    footer = f"converged={chain.converged}\nburn_in_rows={burn_in}\ncomplete=1"
    with atomic_path(path) as scratch:
        header = "\n".join(lines)
        np.savetxt(scratch, table, "%.17g", "\t", "\n", header, footer, "#", "utf-8")
    return path


def chain_posterior(chain: ChainFile, options: Settings | None = None) -> PipelinePosterior:
    """Set up the pipeline that a chain's header records, with the very data that it fitted."""
    params, values, priors = (
        Inifile(io.StringIO(chain.ini(part))) for part in ("params", "values", "priors")
    )
    if not params.has_option("clustercal", "data_file"):
        raise InputError(f"{chain.path} was not made by a clustercal pipeline. Give one that was.")
    # `cosmosis --only` fixes parameters without saying so in the values.
    fixed = {
        f"{section}.{name}": Parameter.parse_parameter(text)[0]
        for (section, name), text in values
        if f"{section}--{name}".lower() not in chain.columns
    }
    changes, name = dict(options or {}), params.get("clustercal", "data_file")
    if moved := changes.get("clustercal.data_file"):
        name = " ".join(str(Path(each).resolve()) for each in split_paths(str(moved)))
        changes["clustercal.data_file"] = name
    folder, files = _find_data(chain, name)
    if files != [folder / each for each in split_paths(name, folder)]:
        log.warning(
            "Caution: %s has been measured again since %s was run. The chain's own data are in %s.",
            *(name, chain.path, " ".join(map(os.path.relpath, files))),
        )
        changes["clustercal.data_file"] = files
    recorded: dict[str, Any] = {"columns": chain.columns, "values": values, "priors": priors}

    def build(options: Settings) -> PipelinePosterior:
        return build_posterior(params, options, fixed, **recorded)

    with contextlib.chdir(folder):
        first_format = str(chain.metadata.get(FORMAT_KEY)) == "1"
        posterior = _with_every_scale(build, params, changes) if first_format else build(changes)
        # Version 0.2.0 let surveys share a relation unasked. The chain's columns show where it did.
        lacked = {name.partition("--")[0] for name in {*posterior.names} - {*chain.columns}}
        if lacked and len(files) > 1:
            asked = params.get("clustercal", "tie", fallback="")
            posterior = build(changes | {"clustercal.tie": [asked, *lacked]})
            posterior.pipeline.options.set("clustercal", "tie", asked)
            if not params.has_option("clustercal", "tie"):
                posterior.pipeline.options.remove_option("clustercal", "tie")
        if not options and outputs.model_digest(posterior.pipeline) != chain.metadata[MODEL_KEY]:
            raise InputError(
                f"A table that the pipeline of {chain.path} reads has changed since the "
                "chain was run. Restore it, or run the chain again."
            )
    return posterior


def _with_every_scale(
    build: Callable[[Settings], PipelinePosterior], params: Inifile, options: Settings
) -> PipelinePosterior:
    """Rebuild a chain of format 1, which fitted every row of w(theta) within the user's cuts.

    It was weighted by the jackknife if the analytic covariance failed in any of them.
    """
    files = {name: params.get(name, "file") for name in params.get("pipeline", "modules").split()}
    section = next((name for name in files if files[name].endswith("_wtheta_like.py")), None)
    if section is None:
        return build(options)

    def assuming(**assumed: object) -> PipelinePosterior:
        unset = [key for key in assumed if not params.has_option(section, key)]
        posterior = build({f"{section}.{key}": assumed[key] for key in unset} | dict(options))
        # The chain's hash is of the options that it recorded.
        for key in unset:
            posterior.pipeline.options.remove_option(section, key)
        return posterior

    posterior = assuming(theta_min=0)
    if (usable := posterior.data.require("wtheta").usable).all():
        return posterior
    by_jackknife = assuming(theta_min=0, covariance="jackknife")
    return posterior if usable[by_jackknife.kept_rows].all() else by_jackknife


def _find_data(chain: ChainFile, name: str) -> tuple[Path, list[Path]]:
    """Return the folder that the chain ran in, and the data vectors that it fitted."""
    digests = chain.metadata.get("clustercal_data", "").split("+")
    beside = chain.path.resolve().parent / chain.metadata.get("clustercal_workdir", ".")
    for folder in filter(Path.is_dir, (beside, Path.cwd())):
        named = [folder / each for each in split_paths(name, folder)]
        versions = [path for each in named for path in (*earlier_versions(each), each)]
        found = {outputs.file_digest(path): path for path in versions if path.is_file()}
        if found.keys() >= set(digests) and len(named) == len(digests):
            return folder, [found[each] for each in digests]
    raise InputError(
        f"{chain.path} was fitted to a data vector that is not at {name}, or has changed since. "
        "Say where the original is with -p clustercal.data_file=PATH."
    )
