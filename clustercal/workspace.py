"""``clustercal init``: a folder of ini files and data, from which the pipelines run."""

import contextlib
import logging
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from clustercal import parameters
from clustercal.cosmology.approximate import FINE_K, rms_contrast, smooth_power
from clustercal.cosmology.prior_box import progress
from clustercal.cosmology.universe import CRITICAL_DENSITY, Cosmology
from clustercal.data import DataSet, read_datavector
from clustercal.errors import InputError, suggest
from clustercal.files import atomic_path, shipped_root
from clustercal.halos.bias import tinker10_bias
from clustercal.inference.surveys import (
    NUISANCES,
    OPTICAL_SECTIONS,
    RELATIONS,
    SurveyNames,
    join_surveys,
    require_independent,
)
from clustercal.parameters import COSMOLOGY_SECTION, LN_A, Parameter, free_bias, values_lines
from clustercal.selection.population import free_samples
from clustercal.statistics.galaxies import galaxy_parameters
from clustercal.statistics.lensing import SourceBins

_FOLDERS = ("pipelines", "values", "priors", "measurement", "data", "examples")
# These pipelines are for certain published data.
_OWN_DATA = ("costanzi2019", "des_y1", "sdss_des_y1")
# And these take a paper's priors, or its name, for redMaPPer.
_FOR_RICHNESS = ("baxter2016", "sdss_dr8", "mcclintock2019", "des_y1_joint")
# These values files hold a paper's ranges, which stay as published.
_PUBLISHED_RANGES = ("table1", "mcclintock2019")
# Lines of the values and priors files, by (folder, section, name), for other observables.
_WITHOUT_POISSON = {
    ("values", "richness_mass", "scatter"): "0.05  0.2  0.8",
    ("priors", "richness_mass", "scatter"): "gaussian 0.25 0.2",
}
_OPTICAL_LENSING = (*parameters.LENSING_TRANSITION, *parameters.OWN_BOOST)
_FOR_GAS = {
    # Mass goes as a power of 0.5 to 1 of SZ and X-ray observables, and a flux falls with distance.
    ("values", "mass_richness", "ln_a"): "31.0  34.0  36.0",
    ("values", "mass_richness", "alpha"): "-0.5  0.9  2.5",
    ("values", "mass_richness", "sigma"): "0.05  0.25  0.5",
    ("values", "mass_richness", "skewness"): "0.0",
    ("values", "mass_richness", "boost_variance"): "0.0",
    ("priors", "mass_richness", "boost_variance"): "",  # which removes the line
    ("priors", "mass_richness", "alpha"): "gaussian 0.9 0.4",
    ("priors", "mass_richness", "beta"): "gaussian 0.0 4.0",
    ("values", "richness_mass", "ln_richness"): "1.5  4.0  7.0",
    ("values", "richness_mass", "mass_slope"): "0.4  1.0  2.5",  # X-ray luminosity has nearly 2
    ("values", "richness_mass", "scatter"): "0.07  0.2  0.8",
    ("values", "richness_mass", "z_slope"): "-10.0  0.0  5.0",
    ("priors", "richness_mass", "z_slope"): "gaussian 0.0 4.0",
} | {
    (folder, each.section, each.name): ""
    for folder, each in product(("values", "priors"), _OPTICAL_LENSING)
}
_JOINT = Path("pipelines/joint.ini")
# These add modules of the standard library to it, which init cannot set up and need not.
_WITH_LIBRARY = (Path("pipelines/joint_bao_sn.ini"), Path("pipelines/joint_planck.ini"))
_JOINT_LIKELIHOODS = ("counts_like", "profiles_like", "clustering_like")
# Without spectra, nothing measures how many photo-zs are far off. Simulated finders have up to 5%.
# False clusters are no likelier for that, so they make a smaller part of the wider prior.
_WITHOUT_SPECTRA = {
    ("priors", "selection_bias", "unclustered"): "gaussian 0.0 0.025",
    ("values", "selection_bias", "false_share"): "0.0  0.3  0.6",
}
# Spectra that replaced their photo-zs measure no errors, but do place wrong centres.
_ALL_PHOTOMETRIC = {
    ("values", "selection_bias", "centre_bias"): "0.0",
    ("priors", "selection_bias", "centre_bias"): "",
}
# A fit of w(theta) brings its own prior on the boost.
_WITH_ANGLES_ALONE = {("priors", "selection_bias", "boost"): ""}
_ALL_POOR = "; Every bin starts below 20, where clusters and halos match poorly.\nfree_below = 0"
# A section with the comments above it.
_SECTION = re.compile(r"(?m)^(?:;.*\n)*\[(\w+)\]\n(?:(?:;.*\n)*\w.*\n)*\n?")
_STUB = '''"""Runs this module of whichever clustercal is installed, so the folder can travel."""

from clustercal.host.patches import installed_module

__getattr__ = installed_module(__file__)
'''

Files = dict[Path, bytes]


def data_name(folder: Path, data_file: Path) -> Path:
    """Return where in the folder the data vector is, or else where its copy goes."""
    name = Path("data", data_file.name)
    if data_file.resolve().is_relative_to(folder.resolve()):
        name = data_file.resolve().relative_to(folder.resolve())
    # An ini file would take these for a variable or a comment.
    return Path(re.sub(r"[$;#\r\n]", "_", str(name)))


def _galaxy_section(file: Path, data: DataSet) -> str:
    """Return the galaxies' priors or values. Their biases start from the measurement's own fit."""
    if file.parts[0] == "priors":
        priors = parameters.GALAXY_PRIORS.items()
        lines = (f"{each.name} = gaussian {mean} {sd}\n" for each, (mean, sd) in priors)
        return f"[galaxies]\n{''.join(lines)}"
    measured, own = data.line_of_sight, list(galaxy_parameters(data))
    for index, bias in enumerate(measured.analytic.bias[len(data.samples) :] if measured else ()):
        usual = f"{bias / 3:.2f}  {bias:.2f}  {bias * 3:.2f}"
        own[index] = replace(own[index], usual=usual)
    return values_lines(own)


def _source_lines(file: Path, bins: SourceBins) -> str:
    """Return the priors or values of the source bins, which replace the one error of `m`."""
    is_priors = file.parts[0] == "priors"
    lines = ["; Each source bin's shear bias and redshift shift, from [shear] m_error and z_error."]
    for each, error, trend in zip(bins.parameters, bins.errors, bins.trends.T, strict=True):
        if error and trend.any():
            # Five widths each way hold all of the Gaussian.
            ends = np.clip([-5 * error, 0, 5 * error], *each.limits)
            text = f"gaussian 0.0 {error:g}" if is_priors else "  ".join(f"{x:g}" for x in ends)
            lines.append(f"{each.name} = {text}")
    if not is_priors:
        lines += ["; To add an error that all bins share, give this a range and prior.", "m = 0.0"]
    return "".join(f"{line}\n" for line in lines) * (len(lines) > 1)


def _free_below(surveys: Iterable[DataSet]) -> float | None:
    """Return 0 if the usual limit would leave a survey no bin to model."""
    return 0 if any(len(free_samples(each)) == len(each.samples) for each in surveys) else None


def _mass_from_bias(bias: float, z: float) -> float:
    """Return ln(M200m / Msun) of the halos that have this bias, to about 0.2."""
    cosmology, ln_mass = Cosmology(), np.arange(27.0, 38.0)
    density = CRITICAL_DENSITY * cosmology.h0**2 * cosmology.omega_m
    radii = (3 * np.exp(ln_mass) / (4 * np.pi * density)) ** (1 / 3)
    [power] = smooth_power(cosmology, FINE_K, np.array([z]))
    sigma = np.array([rms_contrast(radius, power) for radius in radii])
    return float(np.interp(bias, tinker10_bias(sigma), ln_mass))


def _likely_ranges(data: DataSet) -> dict[Parameter, tuple[float, float]]:
    """Return the centre and half-width of a range that is sure to hold each relation's amplitude.

    They come from the biases that the measurement fitted. In blind data those are blind too.
    """
    if data.line_of_sight is None:
        # Lensing bounds the mass on both sides, so its range can hold any group or cluster.
        return {LN_A: (32.5, 4.0)} if data.profiles else {}
    samples, proxy, counts = data.samples, data.proxy, [each.count for each in data.samples]
    masses = map(_mass_from_bias, data.line_of_sight.analytic.bias, (x.mean_z for x in samples))
    ln_richness = [each.nodes.weight @ np.log(each.nodes.richness) for each in samples]
    # Take mass in proportion to richness, and allow for any slope from 0 to 2 on the way to the
    # pivot. A factor of 12 in mass, 2.5 in its ln, is many times the error of any useful fit.
    to_pivot = np.log(proxy.pivot) - np.average(ln_richness, weights=counts)
    ln_a = np.average(list(masses), weights=counts) + to_pivot
    # ln_richness is at 5e14 Msun/h, which is reached with a slope of 0.8 +- 0.3.
    rise = np.log(5e14 / Cosmology().h0) - ln_a
    for_mass = ln_a, max(2.5, 2.0 + abs(to_pivot))
    for_richness = np.log(proxy.pivot / proxy.unit) + 0.8 * rise, 1.0 + 0.3 * abs(rise)
    return {LN_A: for_mass, parameters.RICHNESS_MASS[0]: for_richness}


def _widened(text: str, parameter: Parameter, centre: float, half_width: float) -> str:
    """Return a section in which the parameter's range, if it has one, holds this one too."""

    def line(found: re.Match[str]) -> str:
        low, high = float(found[1]), float(found[2])
        least, start, most = np.clip(centre + half_width * np.arange(-1, 2), *parameter.limits)
        if low - 0.5 <= least and most <= high + 0.5:
            return found[0]
        low, high = min(low, round(least)), max(high, round(most))
        return f"{parameter.name} = {low:.1f}  {start:.1f}  {high:.1f}"

    return re.sub(rf"(?m)^{parameter.name} = (\S+) +\S+ +(\S+)$", line, text)


def _fitted_section(
    text: str, section: str, file: Path, data: DataSet, free_below: float | None
) -> str:
    """Return one section of a values or priors file as these data need it."""
    if section == "cluster_bias":
        samples = data.samples if file.stem == "free_bias" else free_samples(data, free_below)
        return (values_lines(free_bias(each.name) for each in samples) or "[cluster_bias]\n") + "\n"
    if section == "galaxies" and data.galaxies:
        return _galaxy_section(file, data)
    if section in OPTICAL_SECTIONS and not data.proxy.is_optical:
        return ""
    if section == "lensing" and (bins := data.profiles and data.profiles.sources):
        text = re.sub(r"(?m)^(;.*\n)*m = .*\n", _source_lines(file, bins), text)
    lines = {} if data.proxy.counts_galaxies else _WITHOUT_POISSON
    if not (data.line_of_sight and data.line_of_sight.redshifts.spectra):
        lines = lines | _WITHOUT_SPECTRA
    if not (data.line_of_sight and data.line_of_sight.redshifts.spec_fraction.any()):
        lines = lines | _ALL_PHOTOMETRIC
    if not data.line_of_sight and file.stem == "mass_richness":
        lines = lines | _WITH_ANGLES_ALONE
    for (*where, name), value in (lines | ({} if data.proxy.is_optical else _FOR_GAS)).items():
        if where == [file.parts[0], section]:
            text = re.sub(rf"(?m)^{name} = .*\n", value and f"{name} = {value}\n", text)
    if section in RELATIONS and file.parts[0] == "values" and file.stem not in _PUBLISHED_RANGES:
        for parameter, likely in _likely_ranges(data).items():
            text = _widened(text, parameter, *likely) if parameter.section == section else text
    return text


def _in_place_of(section: re.Match[str], file: Path, data: DataSet) -> re.Match[str]:
    """Return a section or, for that of a richness, the one of an SZ survey's own relation."""
    if section[1] != "richness_mass" or data.survey.noise is None:
        return section
    name = f"{data.survey.noise.relation}_sz"
    text = (shipped_root() / file.with_stem(name)).read_text()
    return next(each for each in _SECTION.finditer(text) if each[1] == name)


def _fitted(text: str, file: Path, surveys: Sequence[tuple[SurveyNames, DataSet]]) -> str:
    """Fit a values or priors file to the data, with a copy of each section that a survey owns."""
    free_below = _free_below(data for _, data in surveys)

    def copies(found: re.Match[str]) -> str:
        parts = []
        for names, data in surveys:
            whole, section = _in_place_of(found, file, data).group(0, 1)
            own = f"{section}_{names.number}" if names.number > 1 else section
            copied = names.number == 1 or section in (*RELATIONS, *NUISANCES, "cluster_bias")
            if copied and names.section(section) == own:
                part = _fitted_section(whole, section, file, data, free_below)
                parts.append(part.replace(f"[{section}]\n", f"[{own}]\n").rstrip("\n"))
        return "".join(f"{part}\n\n" for part in parts if part)

    return _SECTION.sub(copies, text).rstrip("\n") + "\n"


def _checked_cosmology(given: Mapping[str, float | str]) -> dict[str, float]:
    """Return the parameters as numbers, or refuse any that describe no universe."""
    known, values = {each.name: each for each in parameters.COSMOLOGY}, {}
    for name, value in given.items():
        if (each := known.get(name.lower())) is None:
            raise InputError(f"--cosmology has no parameter {name}. {suggest(name.lower(), known)}")
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = np.nan
        low, high = each.limits
        if not (np.isfinite(number) and low <= number <= high):
            limits = f" from {low:g} to {high:g}" if np.isfinite(low) else ""
            raise InputError(
                f"--cosmology {name}={value}: give one number{limits}, as in "
                f"{each.name}={each.usual}."
            )
        values[each.name] = number
    Cosmology.of(values).require_physical()
    return values


def _fix_cosmology(files: Files, cosmology: Mapping[str, float]) -> None:
    """Fix these parameters in every values file that has a cosmology, and drop their priors."""

    def fixed(found: re.Match[str], is_values: bool) -> str:
        if found[1] != COSMOLOGY_SECTION:
            return found[0]
        text = found[0].rstrip("\n") + "\n"
        for name, value in cosmology.items():
            replaced = "a_s|sigma_8" if name in ("a_s", "sigma_8") else name
            line = f"{name} = {value}  ; from init --cosmology\n" if is_values else ""
            text, count = re.subn(rf"(?m)^({replaced}) = .*\n", line, text)
            text += "" if count else line
        return text + "\n" * found[0].endswith("\n\n")

    for folder in ("values", "priors"):
        for name in [each for each in files if each.match(f"{folder}/*.ini")]:
            change = partial(fixed, is_values=folder == "values")
            files[name] = _SECTION.sub(change, files[name].decode()).encode()


def _shipped() -> Files:
    root = shipped_root()
    files = {
        path.relative_to(root): path.read_bytes()
        for each in _FOLDERS
        for path in sorted((root / each).iterdir())
        if path.is_file()
    }
    for path in sorted(root.glob("modules/*/*.py")):
        files[path.relative_to(root)] = _STUB.encode()
        # CosmoSIS copies its citations into each chain.
        if (description := path.with_name("module.yaml")).is_file():
            files[description.relative_to(root)] = description.read_bytes()
    for path in sorted(Path(__file__).parent.glob("forecast/*/*.ini")):
        files[Path("forecast", path.parent.name, path.name)] = path.read_bytes()
    return files


def _write(files: Files, folder: Path) -> None:
    for name, content in files.items():
        with atomic_path(folder / name) as scratch:
            scratch.write_bytes(content)


def _set_up(files: Files, runs: Sequence[tuple[Path, dict[str, str]]]) -> list[set[str] | str]:
    """Set up pipelines, each with some options, in a scratch folder.

    Return the parameters that each reads, or the message with which it refuses.
    """
    from clustercal.host.guards import stages_of  # slow to import
    from clustercal.host.pipeline import set_up

    outcomes: list[set[str] | str] = []
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        _write(files, Path(scratch))
        stack.enter_context(contextlib.chdir(scratch))
        # The run itself will give any caution.
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.WARNING)
        for name, options in progress(runs, "Trying the pipelines", delay=5):
            try:
                stages = stages_of(set_up(str(name), options))
                outcomes.append({each.key for stage in stages for each in stage.parameters})
            except InputError as error:
                outcomes.append(str(error))
    return outcomes


def _only(read: set[str], text: str) -> str:
    """Return a values or priors file with no other parameters than the cosmology and these."""

    def section(found: re.Match[str]) -> str:
        def line(entry: re.Match[str]) -> str:
            return entry[0] * (found[1] == COSMOLOGY_SECTION or f"{found[1]}.{entry[1]}" in read)

        return re.sub(r"(?m)^(?:;.*\n)*(\w+) = .*\n", line, found[0])

    return _SECTION.sub(section, text)


def _suit_joint(files: Files, surveys: Sequence[DataSet]) -> str:
    """Leave joint.ini the statistics that these data allow, or else return why it has too few."""
    text = files[_JOINT].decode()
    if not all(each.proxy.counts_galaxies for each in surveys):
        # The default is log-normal, or else the relation that goes with a survey's noise.
        text = text.replace("richness_model = projected\n", "")
    files[_JOINT] = text.encode()
    runs = [(_JOINT, {"pipeline.modules": f"richness_mass {x}"}) for x in _JOINT_LIKELIHOODS]
    outcomes = dict(zip(_JOINT_LIKELIHOODS, _set_up(files, runs), strict=True))
    kept = {module: read for module, read in outcomes.items() if isinstance(read, set)}
    refusals = {x: " ".join(why.split()) for x, why in outcomes.items() if isinstance(why, str)}
    if len(kept) < 2:
        return f"It needs two of counts, lensing and clustering. {next(iter(refusals.values()))}"
    for module in refusals:
        text = _SECTION.sub(lambda found, gone=module: found[0] * (found[1] != gone), text)  # type: ignore[misc]
    notes = "".join(f"; {module} is left out. {why}\n" for module, why in refusals.items())
    modules = f"{notes}modules = richness_mass {' '.join(kept)}"
    files[_JOINT] = re.sub(r"(?m)^modules = .*$", lambda _: modules, text).encode()
    for name in _WITH_LIBRARY:
        every = " ".join(_JOINT_LIKELIHOODS).encode()
        files[name] = files[name].replace(every, " ".join(kept).encode())
    for name in (Path("values/joint.ini"), Path("priors/joint.ini")):
        whole = re.sub(
            r"%include (.*)\n", lambda x: files[Path(x[1])].decode(), files[name].decode()
        )
        files[name] = _only(set().union(*kept.values()), whole).encode()
    return ""


def _fit_to_data(files: Files, folder: Path, data_files: Sequence[Path]) -> dict[Path, str]:
    """Change `files` to fit these data, and return why each pipeline that is left out is."""
    surveys = [read_datavector(file) for file in data_files]
    require_independent(surveys, list(map(str, data_files)))
    names = [data_name(folder, file) for file in data_files]
    if len(set(names)) < len(names):
        raise InputError("Two of the data files have the same name. Rename one.")
    line = f"data_file = {' '.join(map(str, names)).replace('%', '%%')}"
    for name in [each for each in files if each.suffix == ".ini"]:
        text = files[name].decode()
        if name.parts[0] == "pipelines":
            text = re.sub(r"(?m)^data_file = .*$", lambda _: line, text)
            if _free_below(surveys) == 0:
                text = re.sub(r"(?m)^; free_below = .*$", _ALL_POOR, text)
        elif name.parts[0] in ("values", "priors"):
            text = _fitted(text, name, join_surveys(surveys))
        files[name] = text.encode()
    files |= {name: file.read_bytes() for name, file in zip(names, data_files, strict=True)}

    pipelines = [x for x in files if x.match("pipelines/*.ini") and x.stem != "common"]
    left_out = {x: "For certain published data." for x in pipelines if x.stem in _OWN_DATA}
    if not all(each.proxy.counts_galaxies for each in surveys):
        left_out |= {x: "For redMaPPer." for x in pipelines if x.stem in _FOR_RICHNESS}
    relations = {f"{each.survey.noise.relation}_sz" for each in surveys if each.survey.noise}
    for_sz = [x for x in pipelines if x.stem.endswith("_sz") and x.stem not in relations]
    left_out |= dict.fromkeys(for_sz, "For another survey's signal-to-noise.")
    others = [x for x in pipelines if x not in (*left_out, _JOINT, *_WITH_LIBRARY)]
    outcomes = _set_up(files, [(name, {}) for name in others])
    left_out |= {name: x for name, x in zip(others, outcomes, strict=True) if isinstance(x, str)}
    if why := _suit_joint(files, surveys):
        left_out[_JOINT] = why
    for name, other in product(pipelines, list(left_out)):
        if f"%include {other}\n".encode() in files[name]:
            left_out.setdefault(name, left_out[other])
    if len(left_out) == len(pipelines):
        why = left_out[Path("pipelines/mass_richness.ini")]
        raise InputError(f"No pipeline suits these data, so nothing was written. {why}")
    for name in left_out:
        del files[name]
    return left_out


def init(
    folder: str | Path, *data_files: str | Path, cosmology: Mapping[str, float | str] | None = None
) -> dict[Path, str]:
    """Fill `folder` with all that its pipelines read, leaving any edited copy alone.

    Given data vectors, it holds only the pipelines that can fit them. The rest are returned, each
    with the reason. The parameters in `cosmology`, such as ``{"h0": 0.7}``, are fixed in every
    pipeline.
    """
    files, left_out = _shipped(), {}
    _fix_cosmology(files, _checked_cosmology(cosmology or {}))
    if data_files:
        left_out = _fit_to_data(files, Path(folder), list(map(Path, data_files)))
    for name, content in files.items():
        target = Path(folder, name)
        if target.exists() and (target.is_dir() or target.read_bytes() != content):
            raise InputError(
                f"{target} exists and differs from what init would write, so nothing was "
                "written. Choose a new folder, or remove that file."
            )
    _write(files, Path(folder))
    return left_out
