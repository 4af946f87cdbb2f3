"""Write a chain that was sampled from Python, as the cosmosis command would have written it."""

import io
import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
from cosmosis import Inifile, LikelihoodPipeline
from cosmosis.samplers.emcee.emcee_sampler import EmceeSampler

from clustercal.errors import InputError
from clustercal.files import atomic_path
from clustercal.host import outputs, values
from clustercal.inference.chains import Chain


@dataclass(frozen=True)
class Origin:
    """What a pipeline was made from, kept as it was then: files may change during a session."""

    folder: Path
    inis: dict[str, str]
    data: dict[Path, bytes]
    digests: dict[str, str]

    @classmethod
    def of(cls, pipeline: LikelihoodPipeline, changes: dict[tuple[str, str], str]) -> "Origin":
        """Record a pipeline that has just been set up, with these `changes` to its values."""
        inis = {
            "params": _text(pipeline.options),
            "values": _text(values.as_run(pipeline.values_file, changes)),
            "priors": "".join(_text(Inifile(each)) for each in pipeline.priors_files),
        }
        files = [Path(each.file).resolve() for each in pipeline.clustercal_setups]
        data = {each: each.read_bytes() for each in files}
        return cls(Path.cwd(), inis, data, outputs.fingerprint(pipeline, EmceeSampler, 1))


def _text(ini: Inifile) -> str:
    ini.write(text := io.StringIO())
    return text.getvalue()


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
    pipeline, origin = run.posterior.pipeline, run.posterior.origin  # type: ignore[attr-defined]
    files = [os.path.relpath(x, origin.folder) for x in _lasting_data(origin, path, overwrite)]
    params = Inifile(io.StringIO(origin.inis["params"]))
    changes = {
        ("clustercal", "data_file"): " ".join(files),
        ("runtime", "root"): os.path.relpath(params.get("runtime", "root"), origin.folder),
        ("runtime", "sampler"): "emcee",
    }
    for key, text in changes.items():
        params.set(*key, text.replace("%", "%%"))
    metadata = outputs.header(pipeline, "emcee", path, origin.folder) | origin.digests
    metadata |= {"n_varied": len(chain.names), "walkers": run.rows.shape[1], "seed": run.seed}
    metadata["timestamp"] = datetime.now().isoformat()
    lines = ["\t".join([*pipeline.output_names(), "prior", "post"])]
    lines += [f"{key}={value}" for key, value in metadata.items()]
    for part, text in (origin.inis | {"params": _text(params)}).items():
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
