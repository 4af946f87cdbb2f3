"""The output of any sampler as weighted samples, with a verdict on whether to trust them.

On disk a chain is CosmoSIS's text, or a FITS copy of it, so `cosmosis-postprocess` reads it too.
`clustercal.read_chains` drops the burn-in and any last line that was cut short, and weights the
samples of nested samplers. The text has these parts, in order:

- `#` and the column names: the varied parameters as `section--name`, any `extra_output`, and then
  the sampler's own, such as `prior` and `post`.
- `#key=value` lines, with CosmoSIS's metadata (`sampler`, `n_varied`, `walkers` ...) and ours.
- `##` lines, with the pipeline, values and priors files as they were run, between
  `START_OF_PARAMS_INI` and `END_OF_PARAMS_INI` and the like.
- A row for each sample. An ensemble's walkers take turns, and burn-in is included.
- More `#key=value` lines, which say how the run ended.

Our keys are:

- `clustercal_chain_format`: the format's version, which is 2. A higher one is refused. Chains of
  version 1 fitted every scale within their cuts.
- `clustercal_version`: clustercal's version.
- `clustercal_workdir`: the run's working folder, relative to the chain.
- `clustercal_blind`: present if the data are blind.
- `clustercal_data`: a hash of the data vector, by which the report knows that it has the same file.
- `clustercal_parameters`, `clustercal_priors`, `clustercal_model`, `clustercal_layout`: hashes of
  the ranges; the priors; the modules and options; and the sampler and columns. A resume is refused
  if any of the five hashes has changed.
- `surrogate_chi2_error`, at the end: the surrogate's largest error against CAMB, if it was used.
- `converged`, `burn_in_rows`, at the end: the default sampler's verdict, and the number of rows to
  drop.
"""

import glob
import io
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from clustercal.arrays import FloatArray, IntArray
from clustercal.errors import InputError
from clustercal.files import atomic_path
from clustercal.inference.ensemble import diagnose
from clustercal.inference.posterior import Posterior

CHAIN_FORMAT = 2  # of the headers that we write. A chain of a later one is refused.
FORMAT_KEY = "clustercal_chain_format"
# The most by which a stored log posterior may differ from today's, for the same posterior.
# Samplers write their columns to many digits, but CAMB is not the same to the last on all machines.
SAME_POSTERIOR = 0.2
# Keys in a chain's header and footer.
MODEL_KEY = "clustercal_model"
SURROGATE_KEY = "surrogate_chi2_error"
RANK_KEY = "clustercal_rank"
# Of an importance sample: the effective samples in a row, before any weights.
ROW_WORTH_KEY = "clustercal_effective_samples_per_row"
# The key of each input's hash, and what a message calls that input.
INPUTS = {
    "clustercal_data": "the data vector",
    "clustercal_parameters": "the parameters or their ranges",
    "clustercal_priors": "the priors",
    MODEL_KEY: "the modules or their options",
    "clustercal_layout": "the sampler, its walkers, its processes or the extra outputs",
}
MIN_EFFECTIVE_SAMPLES = 400  # for a chain to be quoted; they give a mean to 5% of its error
MARKOV_SAMPLERS = ("emcee", "zeus", "metropolis")
NESTED_SAMPLERS = ("nautilus", "dynesty", "multinest", "polychord")
REWEIGHTED_SAMPLERS = ("apriori", "grid", "importance")
POINT_SAMPLERS = ("maxlike", "fisher")
ChainPaths = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class ChainFile:
    """The whole lines of one file. `metadata` joins the ``#key=value`` lines of both ends."""

    path: Path
    columns: list[str]
    rows: FloatArray
    metadata: dict[str, str]
    comments: list[str]

    def column(self, name: str) -> FloatArray:
        """Return one column. The earliest chains call their posterior ``like``."""
        name = "like" if name == "post" and name not in self.columns else name
        if name not in self.columns:
            raise InputError(f"{self.path} has no column {name}. Restore what CosmoSIS wrote.")
        return self.rows[:, self.columns.index(name)]

    def ini(self, part: str) -> str:
        """Return the text of the ``params``, ``values`` or ``priors`` file that made the chain."""
        marks = [f"{end}_OF_{part.upper()}_INI" for end in ("START", "END")]
        if not set(marks) <= set(self.comments):
            raise InputError(f"{self.path}: the header has no {part} file. Restore its # lines.")
        start, end = map(self.comments.index, marks)
        return "\n".join(self.comments[start + 1 : end]) + "\n"


def _whole_lines(path: Path) -> list[bytes]:
    try:
        lines = path.read_bytes().splitlines(keepends=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a CosmoSIS chain.") from error
    return lines if lines and lines[-1].endswith(b"\n") else lines[:-1]


def _is_row(line: bytes) -> bool:
    return not line.startswith(b"#") and not line.isspace()


def _read_fits(path: Path) -> tuple[list[bytes], FloatArray]:
    from astropy.io import fits  # slow to import

    try:
        with fits.open(path, memmap=False) as hdus:
            table, notes = hdus[1].data, hdus["NOTES"].data.tobytes()
            return notes.splitlines(), np.array([table[name] for name in table.names], float).T
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole FITS chain of a clustercal pipeline ({error}). Give one that "
            "is, or a text chain."
        ) from error


def read_chain_file(path: Path) -> ChainFile:
    """Read a chain with any delimiter, leaving out a last line that was cut short."""
    lines, rows = _read_fits(path) if path.suffix == ".fits" else (_whole_lines(path), None)
    notes = [line.decode(errors="replace").rstrip() for line in lines if line.startswith(b"#")]
    if lines and not lines[0].startswith(b"#"):
        raise InputError(
            f"{path} does not start with a # line of column names. Give a CosmoSIS text chain."
        )
    names = notes[0][1:].lower() if notes else ""
    # The delimiter is whatever follows the first name, which is section--name.
    first = re.match(r"\s*[\w.-]+(\\t|[^\w.-]+)", names)
    delimiter = (first[1].strip() if first else "") or " "
    columns = names.replace(delimiter, " ").split()
    pairs = (note[1:].partition("=") for note in notes[1:] if not note.startswith("##"))
    metadata = {key: value.partition(" #")[0] for key, _, value in pairs}
    if int(metadata.get(FORMAT_KEY, CHAIN_FORMAT)) > CHAIN_FORMAT:
        raise InputError(f"{path} was written by a newer clustercal. Upgrade this one to read it.")
    body = b"".join(line for line in lines if _is_row(line)).replace(delimiter.encode(), b" ")
    try:
        if rows is None:
            rows = np.loadtxt(io.BytesIO(body), ndmin=2) if body else np.empty((0, len(columns)))
        rows = rows.reshape(len(rows), len(columns))
    except ValueError as error:
        raise InputError(
            f"{path}: its rows are not {len(columns)} numbers each, as its first line says "
            f"({error}). Restore the file that CosmoSIS wrote."
        ) from error
    comments = [note[3:] for note in notes if note.startswith("##")]
    return ChainFile(path, columns, rows, metadata, comments)


def write_fits_chain(chain: ChainFile, path: Path) -> None:
    """Write a text chain as CosmoSIS's FITS table, with its ``#`` lines whole in ``NOTES``."""
    from astropy.io import fits  # slow to import
    from astropy.table import Table

    table = fits.table_to_hdu(Table(chain.rows, names=chain.columns))
    for key, text in chain.metadata.items():
        if (key + text).isascii() and len(key + text) < 60 and re.fullmatch(r"\w+", key):
            value: str | float = text
            with suppress(ValueError):
                value = int(text) if text.isdecimal() else float(text)
            if isinstance(value, str) or np.isfinite(value):
                table.header[f"HIERARCH {key.upper()}"] = value
    notes = b"".join(line for line in _whole_lines(chain.path) if not _is_row(line))
    hdus = [fits.PrimaryHDU(), table, fits.ImageHDU(np.frombuffer(notes, np.uint8), name="NOTES")]
    with atomic_path(path) as scratch:
        fits.HDUList(hdus).writeto(scratch)


def metadata_of(path: Path) -> dict[str, str]:
    """Return a chain's `metadata`, or nothing if the file is no chain."""
    try:
        return read_chain_file(path).metadata
    except InputError:
        return {}


def is_fits_copy(copy: Path, path: Path) -> bool:
    """Say whether `copy` was made from the text chain at `path`."""
    return metadata_of(copy).get("uuid", "") == metadata_of(path).get("uuid")


def rank_path(name: Path, number: int) -> Path:
    """Return the file of one MPI rank, counted from 1."""
    return name.with_stem(f"{name.stem}_{number}")


def numbered_paths(name: Path) -> list[Path]:
    """Return the files that have the names of `rank_path`."""
    found = name.parent.glob(f"{glob.escape(name.stem)}_*{name.suffix}")
    return sorted(each for each in found if each.stem[len(name.stem) + 1 :].isdecimal())


def is_rank_file(path: Path) -> bool:
    """Say whether an MPI rank wrote this numbered file, which a user may also have named so."""
    return metadata_of(path).get(RANK_KEY) == path.stem.rpartition("_")[2] != "0"


def keep_first_rows(path: Path, count: int) -> None:
    """Cut the file after `count` rows, which also drops the lines that say how the run ended."""
    lines = _whole_lines(path)
    ends = np.cumsum([len(line) for line in lines])[[_is_row(line) for line in lines]]
    os.truncate(path, ends[count - 1] if count else sum(map(len, lines)))


@dataclass(frozen=True)
class Run:
    """Every step of `sample`: the `positions` and their `chain_columns`, indexed [step, walker]."""

    posterior: Posterior
    seed: int
    positions: FloatArray
    rows: FloatArray


@dataclass(frozen=True)
class Chain:
    """Samples after burn-in, indexed [sample, parameter], with weights that sum to 1.

    `problem` says why they do not describe the posterior, and is empty if they do. `file` is the
    first of the files that they were read from, and `run` is set if they come from `sample`.
    """

    names: list[str]
    sampler: str
    samples: FloatArray
    weights: FloatArray
    log_posterior: FloatArray
    ess: FloatArray
    problem: str
    file: ChainFile | None = None
    run: Run | None = field(default=None, repr=False)

    @property
    def converged(self) -> bool:
        """Whether the samples can be quoted as a result."""
        return not self.problem

    @property
    def mean(self) -> FloatArray:
        """The mean of each parameter."""
        return self.weights @ self.samples

    @property
    def sd(self) -> FloatArray:
        """The standard deviation of each parameter."""
        return np.sqrt(self.weights @ (self.samples - self.mean) ** 2)

    @property
    def best(self) -> FloatArray:
        """The sample of highest posterior."""
        return self.samples[np.argmax(self.log_posterior)]

    def every_column(self) -> tuple[dict[str, FloatArray], FloatArray]:
        """Return all columns of `file`, derived ones too, for the samples in it; and weights."""
        assert self.file
        # The samples are rows of the file, and of any others that were joined to it.
        varied = self.file.rows[:, : len(self.names)]
        row_of = {row.tobytes(): number for number, row in enumerate(varied)}
        rows = np.array([row_of.get(point.tobytes(), -1) for point in self.samples])
        weights, columns = self.weights[rows >= 0], self.file.rows[rows[rows >= 0]].T
        return dict(zip(self.file.columns, columns, strict=True)), weights / weights.sum()


def even_draws(weights: FloatArray, count: int) -> IntArray:
    """Return the indices of samples of equal weight, spread through a chain."""
    # Steps of the golden ratio never keep time with the number of walkers.
    levels, total = np.arange(1, count + 1) * (np.sqrt(5) - 1) / 2 % 1, np.cumsum(weights)
    return np.searchsorted(total, levels * total[-1])


def markov_chain(
    names: list[str],
    sampler: str,
    positions: FloatArray,
    log_posteriors: FloatArray,
    effective_samples: float = MIN_EFFECTIVE_SAMPLES,
) -> Chain:
    """Judge steps indexed [step, walker, parameter], and drop their burn-in."""
    diagnosis = diagnose(positions, log_posteriors)
    log_posteriors = log_posteriors[diagnosis.burn_in :].ravel()
    samples = positions[diagnosis.burn_in :].reshape(len(log_posteriors), -1)
    weights = np.full(len(samples), 1 / len(samples))
    problem = diagnosis.problem(names, effective_samples)
    return Chain(names, sampler, samples, weights, log_posteriors, diagnosis.ess, problem)


def _from_markov(files: Sequence[ChainFile], names: list[str], sampler: str) -> Chain:
    runs = []
    for file in files:
        walkers = int(file.metadata.get("walkers", 1))
        table = np.column_stack([file.rows[:, : len(names)], file.column("post")])
        runs.append(table[: len(table) // walkers * walkers].reshape(-1, walkers, len(names) + 1))
    steps = min(map(len, runs))
    if not steps:
        raise InputError(f"{files[0].path} holds no whole step yet. Let the run go on.")
    joined = np.concatenate([run[-steps:] for run in runs], axis=1)
    chain = markov_chain(names, sampler, joined[..., :-1], joined[..., -1])
    if chain.converged and len(files) == 1 and files[0].metadata.get("converged") == "False":
        return replace(chain, problem="it reached its cap before the effective samples asked for")
    return chain


def _log_weights(file: ChainFile) -> FloatArray:
    if "log_weight" in file.columns:
        return file.column("log_weight")
    if "weight" in file.columns or file.metadata["sampler"] in NESTED_SAMPLERS:
        with np.errstate(divide="ignore"):
            return np.log(file.column("weight"))
    drawn_from_prior = file.metadata["sampler"] == "apriori"
    return file.column("post") - drawn_from_prior * file.column("prior")


def _from_weighted(files: Sequence[ChainFile], names: list[str], sampler: str) -> Chain:
    parts = []
    for file in files:
        log_weights = np.nan_to_num(_log_weights(file), nan=-np.inf, neginf=-np.inf)
        weights = np.exp(log_weights - log_weights.max())
        # Each run counts in proportion to its effective size.
        parts.append(weights * weights.sum() / (weights @ weights))
    weights = np.concatenate(parts)
    total = weights.sum()
    ess, problem = total * float(files[0].metadata.get(ROW_WORTH_KEY, 1)), ""
    if sampler == "importance" and ROW_WORTH_KEY not in files[0].metadata:
        problem = "it reweights every row of its input, burn-in too. Run the sampler again"
    elif sampler in (*NESTED_SAMPLERS, "importance") and not all(map(_finished, files)):
        problem = "the run did not finish"
    elif any(map(_stopped_at_cap, files)):
        problem = "the run stopped at its cap"
    elif ess < MIN_EFFECTIVE_SAMPLES:
        problem = f"it has {ess:.0f} of the {MIN_EFFECTIVE_SAMPLES} effective samples needed"
    used, weights = weights > 0, weights[weights > 0] / total
    samples = np.concatenate([file.rows[:, : len(names)] for file in files])[used]
    log_posterior = np.concatenate([file.column("post") for file in files])[used]
    return Chain(names, sampler, samples, weights, log_posterior, np.full(len(names), ess), problem)


def _finished(file: ChainFile) -> bool:
    """Say whether a nested sampler ended. Before 3.0, CosmoSIS then wrote only their number."""
    counted = file.metadata.get("nsample") == str(len(file.rows))
    return "complete" in file.metadata or (counted and FORMAT_KEY not in file.metadata)


def _stopped_at_cap(file: ChainFile) -> bool:
    """Say whether a nested sampler ran out of iterations, which it marks complete all the same."""
    evaluations = int(file.metadata.get("evaluations", 0))
    limits = {"max_iterations": len(file.rows), "n_like_max": evaluations}
    return any(0 < float(file.metadata.get(key, 0)) <= used for key, used in limits.items())


def _from_single_point(file: ChainFile, names: list[str], sampler: str) -> Chain:
    if sampler == "fisher":
        point = np.array([float(file.metadata[f"mu_{index}"]) for index in range(len(names))])
        problem = "a Fisher matrix forecasts errors about its start, and fits nothing"
    else:
        point = file.rows[np.argmax(file.column("post")), : len(names)]
        problem = f"the {sampler} sampler gives a best point, and no posterior"
    no_samples = np.zeros(len(names))
    return Chain(names, sampler, point[np.newaxis], np.ones(1), np.zeros(1), no_samples, problem)


def chain_paths(path: str | Path) -> list[Path]:
    """Return the file, or the numbered files that an MPI run wrote under that name."""
    path = Path(path)
    if path.is_file():
        _refuse_superseded(path)
        return [path]
    # A run that was to end as FITS is still text while it lasts.
    text = path.with_name(path.name.removesuffix(".txt").removesuffix(".fits") + ".txt")
    found = numbered_paths(path) if path.suffix == ".fits" else []
    return found or ([text] if text.is_file() else numbered_paths(text)) or [path]


def _refuse_superseded(path: Path) -> None:
    """Refuse a serial chain whose name a later MPI run has used too, as version 0.1 allowed."""
    ranks = [rank_path(path, number) for number in (1, 2)]
    if not all(metadata_of(each).get("sampler") == "metropolis" for each in ranks):
        return
    serial, first = read_chain_file(path), read_chain_file(ranks[0])
    names = [re.findall("(?m)^filename =.*", "\n".join(each.comments)) for each in (serial, first)]
    later = first.metadata.get("timestamp", "") > serial.metadata.get("timestamp", "")
    if later and names[0] == names[1]:
        raise InputError(
            f"{path} is older than the MPI run of the same name in {ranks[0]} and those beside "
            "it. Give the numbered files to read that run, or rename this one to read it."
        )


def same_posterior(a: ChainFile, b: ChainFile) -> bool:
    """Say whether two files sample the same posterior in the same way, and so can be joined."""
    return a.columns == b.columns and all(
        a.metadata.get(key) == b.metadata.get(key) for key in ["sampler", *INPUTS]
    )


def read_chains(paths: ChainPaths) -> list[Chain]:
    """Read the chains of any sampler, and remove their burn-in.

    Parameters
    ----------
    paths
        One file or several. Those of one posterior and one sampler are joined.

    Returns
    -------
    A chain for each posterior: `names`, `samples` indexed [sample, parameter], `weights`, `mean`
    and `sd`. Quote it only if it is `converged`; `problem` says why not.

    Examples
    --------
    >>> [chain] = clustercal.read_chains("output/sdss_dr8_emcee.txt")
    >>> chain.converged, chain.names[0]
    (True, 'mass_richness--ln_a')
    """
    paths = [paths] if isinstance(paths, str | Path) else paths
    groups: list[list[ChainFile]] = []
    for path in (each for given in paths for each in chain_paths(given)):
        file = read_chain_file(path)
        if not {"sampler", "n_varied"} <= file.metadata.keys() or not len(file.rows):
            raise InputError(
                f"{path} holds no CosmoSIS samples. Give the chain of a run that has written some."
            )
        if "post" in file.columns and not np.isfinite(file.column("post")).any():
            raise InputError(f"{path} has no sample with a finite posterior. Run the chain again.")
        group = next((group for group in groups if same_posterior(group[0], file)), None)
        if group is None:
            groups.append([file])
        # A copy, or a rerun with the same seed, adds no information.
        elif not any(np.array_equal(file.rows[:100], each.rows[:100]) for each in group):
            group.append(file)
    return [_join(group) for group in groups]


def _join(files: Sequence[ChainFile]) -> Chain:
    first = files[0]
    names, sampler = first.columns[: int(first.metadata["n_varied"])], first.metadata["sampler"]
    if sampler in NESTED_SAMPLERS:
        # Old ones wrote earlier sets of samples before the final one.
        files = [replace(x, rows=x.rows[-int(x.metadata.get("nsample", 0)) :]) for x in files]
    if sampler in MARKOV_SAMPLERS:
        chain = _from_markov(files, names, sampler)
    elif sampler in NESTED_SAMPLERS + REWEIGHTED_SAMPLERS:
        chain = _from_weighted(files, names, sampler)
    elif sampler in POINT_SAMPLERS:
        chain = _from_single_point(first, names, sampler)
    else:
        known = ", ".join(MARKOV_SAMPLERS + NESTED_SAMPLERS + REWEIGHTED_SAMPLERS + POINT_SAMPLERS)
        raise InputError(
            f"{first.path} is from the {sampler} sampler, and clustercal reads only {known}. "
            "Use cosmosis-postprocess."
        )
    return replace(chain, file=files[0])
