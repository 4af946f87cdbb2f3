"""A correlated Gaussian prior, from a table or from another analysis's chain.

Other codes' cosmological parameters are matched with ours by meaning, and not by spelling.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clustercal.arrays import FloatArray, is_positive_definite
from clustercal.catalogs.tables import NumberTable, reading
from clustercal.cosmology.universe import Cosmology, s_8_over_sigma_8
from clustercal.data import DataSet, read_datavector
from clustercal.errors import InputError, suggest
from clustercal.files import split_paths
from clustercal.host.outputs import file_digest
from clustercal.host.pipeline import keeping_verbosity
from clustercal.inference.block import Block, read_parameters
from clustercal.inference.chains import metadata_of, read_chains
from clustercal.inference.stages import Setup, Stage
from clustercal.inference.surveys import require_independent
from clustercal.parameters import COSMOLOGY_SECTION, MNU, Parameter
from clustercal.parts import option
from clustercal.statistics.likelihood import build_likelihood

Columns = dict[str, FloatArray]

_BURN_IN = 0.3  # the share of a Markov chain that is dropped, as is usual with GetDist
# So many independent samples give a standard deviation to 7%.
_FEWEST_SAMPLES = 100
# The CosmoSIS standard library's names, with those of CosmoMC, CAMB, CLASS and MontePython.
_SPELLINGS = {
    "h0": "h",
    "omega_m": "omegam omega0_m",
    "omega_b": "omegab omega0_b",
    "omega_c": "omegac omega_cdm omega0_cdm",
    "omega_lambda": "omegal omega_l omega_de",
    "omega_k": "omegak omk",
    "ommh2": "omegamh2",
    "ombh2": "omegabh2",
    "omch2": "omegach2",
    "sigma_8": "sigma8 sigma8_input sigma_8_input",
    "s_8": "s8 s_8_input",
    "a_s": "as",
    "a_s_1e9": "as_1e9",
    "log1e10as": "loga ln10^{10}a_s ln_a_s_1e10",
    "n_s": "ns",
    "w": "w0 w_0 w0_fld",
    "wa": "w_a wa_fld",
    "mnu": "m_nu m_tot",
    "nnu": "neff n_eff",
    "tau": "tau_reio",
}
_OUR_NAME = {each: ours for ours, theirs in _SPELLINGS.items() for each in theirs.split()}
# In CLASS a small omega is a density times h^2. In CosmoSIS, which has no capitals, it is not.
_TIMES_H2 = {"omega_m": "ommh2", "omega_b": "ombh2", "omega_cdm": "omch2", "omega_c": "omch2"}
_ONLY_CLASS = {"omega_cdm", "ln10^{10}A_s", "ln_A_s_1e10", "tau_reio", "100theta_s", "theta_s_100"}
_ONLY_COSMOSIS = {"h0", "a_s", "sigma_8", "s_8"}

# Each parameter from others. The first rule whose columns are there is used.
_RULES: list[tuple[str, Callable[[Columns], FloatArray]]] = [
    ("h0", lambda c: c["hubble"] / 100),
    ("omega_b", lambda c: c["ombh2"] / c["h0"] ** 2),
    ("omega_c", lambda c: c["omch2"] / c["h0"] ** 2),
    ("omega_m", lambda c: c["ommh2"] / c["h0"] ** 2),
    ("omega_m", lambda c: 1 - c["omega_lambda"] - c.get("omega_k", 0)),
    ("omega_m", lambda c: c["omega_b"] + c["omega_c"] + _omega_nu(c)),
    ("sigma_8", lambda c: c["s_8"] / s_8_over_sigma_8(c["omega_m"])),
    ("sigma_8", lambda c: c["s8omegamp5"] / np.sqrt(c["omega_m"])),
    ("a_s", lambda c: 1e-10 * np.exp(c["log1e10as"])),
    ("a_s", lambda c: 1e-9 * c["a_s_1e9"]),
    # A values file may vary these instead, before the standard library's consistency module.
    ("hubble", lambda c: 100 * c["h0"]),
    ("ombh2", lambda c: c["omega_b"] * c["h0"] ** 2),
    ("omch2", lambda c: c["omega_c"] * c["h0"] ** 2),
    ("ommh2", lambda c: c["omega_m"] * c["h0"] ** 2),
    ("s_8", lambda c: c["sigma_8"] * s_8_over_sigma_8(c["omega_m"])),
    ("log1e10as", lambda c: np.log(1e10 * c["a_s"])),
    ("a_s_1e9", lambda c: 1e9 * c["a_s"]),
]


def _omega_nu(columns: Columns) -> FloatArray:
    """Return the neutrinos' density: as sampled, or else for the usual least mass."""
    if "omnuh2" in columns:
        return columns["omnuh2"] / columns["h0"] ** 2
    # CLASS's m_ncdm is the mass of one of an unstated number of neutrinos, so it will not do.
    mass: Any = columns["mnu"] if "m_ncdm" in columns else columns.get("mnu", MNU.default)
    return Cosmology(mnu=mass, h0=1.0).omega_nu / columns["h0"] ** 2


def our_name(name: str) -> str:
    """Return our name for a cosmological parameter that is spelt, in lower case, another way."""
    return _OUR_NAME.get(name, name)


def by_meaning(columns: Columns) -> Columns:
    """Add our names to a chain's cosmological columns, and every parameter that follows."""
    found = {our_name(name): values for name, values in columns.items()} | columns
    # Without its capital, only its size tells H0 in km/s/Mpc from h.
    if "h0" in found and np.median(found["h0"]) > 5:
        found["h0"] = found["h0"] / 100
    for name, rule in _RULES:
        if name not in found:
            with contextlib.suppress(KeyError):
                found[name] = rule(found)
    return found


def _load(root: str) -> Any:
    """Return GetDist's samples of the posterior: past any burn-in, and at a temperature of 1."""
    from getdist import IniFile, MCSamples, loadMCSamples  # slow to import

    if (header := MCSamples(root)).paramNames is None:
        raise FileNotFoundError("nothing names its columns")
    burn_in = _BURN_IN if header.sampler == "mcmc" else 0
    samples = loadMCSamples(root, no_cache=True, settings={"ignore_rows": burn_in})
    temperature = samples.properties.float("temperature", 1.0)
    # CosmoMC states it only in its copy of the input, in which action 0 is sampling.
    if Path(inputs := f"{root}.inputparams").is_file() and not IniFile(inputs).int("action", 0):
        temperature = IniFile(inputs).float("temperature", temperature)
    samples.cool(temperature)
    return samples


def _is_times_h2(name: str, label: str, names: set[str], of_class: bool) -> bool | None:
    """Say whether a density with a small omega includes h^2; or None, if nothing shows it."""
    if of_class or f"O{name[1:]}" in names or re.search(r"\\omega|h\^?\{?2", label):
        return True
    return False if "\\Omega" in label or names & _ONLY_COSMOSIS else None


def read_getdist_chain(path: Path) -> tuple[Columns, FloatArray]:
    """Return the columns and weights of all files of a chain of CosmoMC, Cobaya or MontePython."""
    try:
        with contextlib.redirect_stdout(None):
            samples = _load(re.sub(r"([_.]\d+)?\.txt$", "", str(path.resolve())))
    except Exception as error:  # GetDist raises many kinds.
        raise InputError(
            f"{path} is no chain of CosmoSIS, CosmoMC, Cobaya or MontePython ({error}). Give one, "
            "with its .paramnames or .updated.yaml beside it."
        ) from error
    weights, names = samples.weights, set(samples.getParamNames().list())
    if not (effective := weights.sum() ** 2 / (weights @ weights)) >= _FEWEST_SAMPLES:
        raise InputError(
            f"{path} has {effective:.0f} of the {_FEWEST_SAMPLES} effective samples needed, once "
            "burn-in is dropped and any tempering undone. Give a longer chain."
        )
    theory = (samples.paramNames.info_dict or {}).get("theory") or {}
    of_class = "classy" in theory or bool(names & _ONLY_CLASS)
    columns = {
        our_name(name.lower()): np.full(len(weights), value)
        for name, value in samples.ranges.fixedValueDict().items()
        if our_name(name.lower()) in ("h0", "mnu")
    }
    for each, values in zip(samples.getParamNames().names, samples.samples.T, strict=True):
        name, described = each.name.lower(), " ".join([each.label, *each.renames])
        if each.name in _TIMES_H2:
            if (times_h2 := _is_times_h2(name, described, names, of_class)) is None:
                raise InputError(
                    f"{path}: nothing shows whether its {name} includes h^2, as in CLASS. In its "
                    f".paramnames or .yaml, call it {_TIMES_H2[name]} if so, or else O{name[1:]}."
                )
            name = _TIMES_H2[name] if times_h2 else name
        # MontePython saves a parameter over its scale, with which it starts the label.
        scale = re.match(r"\$?10\^\{(-\d+)\}", each.label)
        columns[name] = values * 10.0 ** int(scale[1]) if scale else values
        for alias in set(each.renames) - _TIMES_H2.keys():
            columns.setdefault(alias.lower(), columns[name])
    return columns, weights


MOST_PARAMETERS = 200  # A longer table is some other file, such as a chain.


class Moments(NamedTuple):
    """Parameters by ``section.name``, with their mean and covariance."""

    keys: list[str]
    mean: FloatArray
    covariance: FloatArray


def full_key(name: str) -> str:
    """Return ``section.name``. A name without a section is a cosmological parameter."""
    name = name.strip().lower().replace("--", ".")
    return name if "." in name else f"{COSMOLOGY_SECTION}.{name}"


def our_key(key: str) -> str:
    """Return a `full_key` with our spelling of a cosmological name, such as sigma_8 for sigma8."""
    section, _, name = key.partition(".")
    return full_key(our_name(name)) if section == COSMOLOGY_SECTION else key


def _checked(path: Path, found: Moments) -> Moments:
    finite = np.isfinite(found.mean).all() and np.isfinite(found.covariance).all()
    if not (finite and is_positive_definite(found.covariance)):
        raise InputError(
            f"{path}: the covariance of {', '.join(found.keys)} is not finite, symmetric and "
            "positive definite. Name each parameter once, and none that is fixed or follows from "
            "the others."
        )
    return found


def read_prior_table(path: Path, wanted: Sequence[str] = ()) -> Moments:
    """Read the columns parameter, mean and sd, then any correlations, named like the rows."""
    table = NumberTable(path, "gaussian_prior", MOST_PARAMETERS)
    keys = list(map(full_key, table.words("parameter", "the name, as section.name")))
    mean, sd = table.finite("mean", "the prior's mean"), table.finite("sd", "the prior's width")
    others = {full_key(head): x for x, head in table.headings.items() if x not in table.used}
    if len(set(keys)) < len(keys) or (others and others.keys() != set(keys)):
        raise InputError(
            f"{path}: needs one row for each parameter and, after sd, either no columns or one of "
            f"correlations named after each row. It has the rows {', '.join(keys)} and the columns "
            f"{', '.join(table.names)}. Mend it."
        )
    correlation = np.eye(len(keys))
    if others:
        correlation = np.array([table.finite(others[key], "a correlation") for key in keys])
    if not (np.allclose(np.diag(correlation), 1) and np.all(sd > 0)):
        raise InputError(f"{path}: each sd must be above 0, and each self-correlation 1. Mend it.")
    for key in set(wanted) - set(keys):
        raise InputError(f"{path} has no row for {key}. {suggest(key, keys)}")
    rows = [keys.index(key) for key in wanted or keys]
    covariance = (correlation * np.outer(sd, sd))[np.ix_(rows, rows)]
    return _checked(path, Moments([keys[row] for row in rows], mean[rows], covariance))


def _from_cosmosis(path: Path) -> tuple[Columns, FloatArray]:
    chain = read_chains([path])[0]
    if not chain.converged:
        raise InputError(f"{path} gives no prior: {chain.problem}. Use a chain that has converged.")
    if "clustercal_blind" in metadata_of(path):
        raise InputError(
            f"{path} is blind, so its values are shifted, and would shift this fit. Use a chain "
            "of data that are not blind."
        )
    return chain.every_column()


def read_prior_chain(path: Path, wanted: Sequence[str]) -> Moments:
    """Return the moments of a chain's parameters, marginalised over all others."""
    with reading(path):
        of_cosmosis = b"#n_varied=" in path.read_bytes()
    given, weights = (_from_cosmosis if of_cosmosis else read_getdist_chain)(path)
    prefix = f"{COSMOLOGY_SECTION}."
    columns = by_meaning({full_key(name).removeprefix(prefix): x for name, x in given.items()})
    values = []
    for key in wanted:
        name, ours = (each.removeprefix(prefix) for each in (key, our_key(key)))
        if name not in columns and ours not in columns:
            raise InputError(f"{path} has no samples of {name}. {suggest(name, columns)}")
        values.append(columns[name if name in columns else ours])
    mean = np.average(values, axis=1, weights=weights)
    covariance = np.atleast_2d(np.cov(values, aweights=weights, ddof=0))
    return _checked(path, Moments(list(wanted), mean, covariance))


@dataclass(frozen=True)
class PriorOptions:
    """The section [gaussian_prior]."""

    table: str = option("", "Columns parameter, mean and sd, then any correlations")
    chain: str = option("", "Or one file of a chain from CosmoSIS, CosmoMC, Cobaya or MontePython")
    parameters: tuple[str, ...] = option(
        (), "Those to take, as section.name or a cosmological name; by default all in a table"
    )


def _data_behind(chain: Path, files: list[str]) -> list[DataSet]:
    """Return all the data that one of our own chains rests on, and refuse it if it is no prior.

    It must pass its verdict, and share no clusters with the data vectors in `files`.
    """
    from clustercal.report.results import load_results  # slow to import
    from clustercal.report.verdict import failures

    if not (digests := metadata_of(chain).get("clustercal_data")):
        return []
    twice = (
        f"[gaussian_prior] {chain} rests on the same clusters as this fit, so they would count "
        "twice. Take the prior from independent data, or fit all the statistics together."
    )
    if any(file_digest(Path(file)) in digests.split("+") for file in files):
        raise InputError(twice)
    try:
        with keeping_verbosity():
            [result] = load_results(chain)
    except InputError as error:
        raise InputError(
            f"[gaussian_prior] {chain} cannot be checked without its working folder. Restore "
            f"that, or give the prior as a table. ({error})"
        ) from error
    behind = [survey.posterior.data for survey in result.surveys]
    for stage in result.posterior.stages:
        behind += getattr(stage, "data_behind", [])
    for file, other in product(files, behind):
        try:
            ours = replace(read_datavector(file), blind=False)
            require_independent([ours, other], [file, str(chain)])
        except InputError as error:
            raise InputError(twice) from error
    if failed := failures(result):
        raise InputError(
            f"[gaussian_prior] {chain} fails its verdict, so it gives no prior. {failed[0]}"
        )
    return behind


class GaussianPriorStage(Stage):
    """Multiplies the priors of the values and priors files by one Gaussian."""

    Options = PriorOptions
    uses_cosmology = per_survey = False

    def __init__(self, setup: Setup, options: PriorOptions) -> None:
        super().__init__(setup, options)
        wanted = list(map(full_key, options.parameters))
        if bool(options.table) == bool(options.chain) or not (options.table or wanted):
            raise InputError("[gaussian_prior] needs either a table, or a chain and parameters.")
        read = read_prior_table if options.table else read_prior_chain
        keys, mean, covariance = read(Path(options.table or options.chain), wanted)
        if options.chain:
            files = split_paths(setup.shared.data_file)
            self.data_behind = _data_behind(Path(options.chain), files)
        ranges = self.model.context.ranges
        keys = [key if key in ranges else our_key(key) for key in keys]
        if len(set(keys)) < len(keys):
            raise InputError("[gaussian_prior] has one parameter under two names. Keep one.")
        for key, centre, sd in zip(keys, mean, np.sqrt(np.diag(covariance)), strict=True):
            low, high = ranges.get(key, (0, 0))
            if not (low < high and low - 3 * sd < centre < high + 3 * sd):
                raise InputError(
                    f"[gaussian_prior] puts {key} at {centre:.4g} +- {sd:.2g}, but the values file "
                    "does not vary it there. If that value is as we mean it (omega_b and omega_m "
                    "have no h^2, and h0 is H0 / 100), give it a range. Or leave it out of "
                    "`parameters`."
                )
        self.read = [
            Parameter(section, name, name, "", 0.0, (-np.inf, np.inf), "")
            for section, _, name in (key.partition(".") for key in keys)
        ]
        self.gaussian = build_likelihood(mean, covariance)

    def run(self, block: Block) -> None:
        """Write the likelihood ``gaussian_prior``."""
        values = np.broadcast_arrays(*map(np.atleast_1d, read_parameters(block, self.read)))
        self.put_term(block, "gaussian_prior", self.gaussian.term(np.concatenate(values, -1)))
