"""Refuse the slips in a pipeline's files that CosmoSIS would pass over in silence."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from cosmosis import DataBlock, Inifile, LikelihoodPipeline, Sampler
from cosmosis.runtime.parameter import Parameter
from cosmosis.runtime.prior import Prior

from clustercal.arrays import FloatArray
from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.universe import GROWTH_WAVENUMBER, Cosmology, Universe
from clustercal.errors import InputError, suggest
from clustercal.host.stage import own_options
from clustercal.inference import block as blocks
from clustercal.inference.block import AMPLITUDES, OTHER_NAMES, OTHER_PHYSICS, Key, cure_for
from clustercal.inference.evaluation import check_ranges, refuse_double_counting
from clustercal.inference.stages import Stage
from clustercal.parameters import COSMOLOGY, PARAMETERS
from clustercal.parameters import COSMOLOGY_SECTION as SECTION

_NAMED_FILES = (
    ("gaussian_prior", "table", "gaussian_prior"),
    ("gaussian_prior", "chain", "gaussian_prior"),
    ("clustercal", "lensing_file", "lensing_like"),
)
OUR_SECTIONS = {"cluster_bias", *(each.section for each in PARAMETERS.values())}

# The options that CosmoSIS reads, which it lists nowhere. A test holds them to its source.
COSMOSIS_OPTIONS = {
    "runtime": "sampler root resume verbosity output pre_script post_script pool_stdout "
    "import_samplers global",
    "pipeline": "modules values priors likelihoods extra_output debug timing quiet shortcut "
    "fast_slow first_fast_module failure_log",
    "output": "filename format delimiter lock privacy blinding-header verbosity",
}
OF_ALL_SAMPLERS = "covmat covmat_scale start_input start_method"
SAMPLER_OPTIONS = {
    "apriori": "nsample save",
    "dynesty": "bound dlogz max_call min_eff min_ncall mode nlive parallel_prior print_progress "
    "queue_size sample update_interval",
    "emcee": "a effective_samples nsteps random_start samples seed start_points walkers",
    "fisher": "method step_count step_size step_size_max step_size_min use_numdifftools",
    "grid": "allow_large nsample_dimension nstep save",
    "importance": "add_to_likelihood input nstep",
    "maxlike": "max_posterior maxiter method nsteps output_block output_covmat output_ini "
    "reiterations repeats tolerance",
    "metropolis": "cobaya covmat_sample_start drag exponential_probability nsteps oversampling "
    "random_start rconverge samples save_during_tuning tuning_end tuning_frequency "
    "tuning_grace",
    "multinest": "cluster_dimensions constant_efficiency efficiency feedback ins live_points "
    "log_zero max_iterations max_modes mode_separation mode_ztolerance "
    "multinest_outfile_root random_seed resume tolerance update_interval "
    "wrapped_params",
    "nautilus": "discard_exploration enlarge_per_dim f_live n_batch n_eff n_like_max n_live "
    "n_networks n_points_min n_shell n_update resume seed split_threshold verbose",
    "polychord": "base_dir boost_posteriors cluster_posteriors compression_factor "
    "equally_weighted_posteriors fast_fraction feedback live_points log_zero "
    "max_iterations nprior num_repeats polychord_outfile_root random_seed resume "
    "tolerance weighted_posteriors",
    "test": "analyze_fast_slow fatal_errors graph print_log save_dir",
    "zeus": "maxiter maxsteps moves nsteps patience random_start samples start_points "
    "tolerance tune verbose walkers",
}


def stages_of(pipeline: LikelihoodPipeline) -> list[Stage]:
    """Return the pipeline's modules that are ours."""
    return [module.data for module in pipeline.modules if isinstance(module.data, Stage)]


def is_all_ours(pipeline: LikelihoodPipeline) -> bool:
    """Say whether it has no one else's module."""
    return len(stages_of(pipeline)) == len(pipeline.modules)


def span(parameter: Parameter) -> tuple[float, float, float]:
    """Return a parameter's minimum, start and maximum."""
    return parameter.limits[0], parameter.start, parameter.limits[1]


def extra_outputs(pipeline: LikelihoodPipeline) -> list[tuple[str, str]]:
    """Return the entries of the datablock that ``[pipeline] extra_output`` adds to the chain."""
    return [(section.lower(), name.lower().split("#")[0]) for section, name in pipeline.extra_saves]


def _near(name: str, known: Collection[str]) -> list[str]:
    return difflib.get_close_matches(name, known, n=1, cutoff=0.8)


def check_options(
    pipeline: LikelihoodPipeline, overridden: Collection[Key], samplers: Collection[str] = ()
) -> None:
    """Refuse unknown names in CosmoSIS's own sections, and sections that nothing reads.

    `overridden` has the (section, name) of each option that was given with ``-p``.
    """
    ini = pipeline.options
    known = {section: set(names.split()) for section, names in COSMOSIS_OPTIONS.items()}
    for name in SAMPLER_OPTIONS.keys() & samplers:
        # A user's own sampler may have taken the name, and read other options.
        if Sampler.registry[name].__module__.startswith(("cosmosis", "clustercal")):
            known[name] = {*SAMPLER_OPTIONS[name].split(), *OF_ALL_SAMPLERS.split()}
    if "emcee" in known and ini.has_option("emcee", "effective_samples"):
        known["emcee"].remove("a")  # The scale of the stretch move, which is then not used.
    for section, names in known.items():
        for name in set(own_options(ini, section)) - names:
            raise InputError(f"[{section}] has no option {name}. {suggest(name, names)}")

    all_ours = is_all_ours(pipeline)
    if all_ours and ini.getboolean("pipeline", "fast_slow", fallback=False):
        raise InputError(
            "[pipeline] fast_slow can confuse two points, and gains nothing here. Remove it: "
            "clustercal's modules cache their slow work themselves."
        )

    modules = [module.name for module in pipeline.modules]
    in_use = {"clustercal", *known, *modules}
    parameters = {each.section for each in pipeline.parameters}
    # A file may describe modules that it does not run, but an override of one is a slip.
    meant = () if ("pipeline", "modules") in overridden else [section for section, _ in overridden]
    # Other people's modules and samplers may read any section.
    no_other_reader = all_ours and not ini.get("runtime", "import_samplers", fallback="")
    for section in sorted(set(ini.sections()) - in_use - set(Sampler.registry)):
        if ini.has_option(section, "file") and section not in meant:
            continue
        if section in parameters:
            raise InputError(
                f"[{section}] belongs in the values file, and does nothing in the pipeline file. "
                "On the command line, set parameters with -v, not -p."
            )
        if near := _near(section, in_use):
            raise InputError(f"Nothing reads the section [{section}]. Did you mean [{near[0]}]?")
        if no_other_reader or section in ("camb", "class", "halofit", *OTHER_PHYSICS):
            raise InputError(
                f"Nothing reads the section [{section}]: this pipeline runs {', '.join(modules)}. "
                "Give the option to one of those, or remove it."
            )


def check_named_files(pipeline: LikelihoodPipeline, overridden: Collection[Key]) -> None:
    """Refuse a prior or a table of lensing masses that is named, but that no module fits."""
    ini, files = pipeline.options, {Path(each.filename).stem for each in pipeline.modules}
    for section, name, module in _NAMED_FILES:
        # To list other modules with -p is to set the file's own choices aside.
        if ("pipeline", "modules") in overridden and (section, name) not in overridden:
            continue
        # Someone else's module may fit the masses that ours predict for the table.
        if name == "lensing_file" and not is_all_ours(pipeline):
            continue
        if ini.get(section, name, fallback="") and f"clustercal_{module}" not in files:
            raise InputError(
                f"[{section}] {name} is set, but would be ignored. Add {module} to [pipeline] "
                f"modules, or remove {name}."
            )


def _run_once(pipeline: LikelihoodPipeline) -> DataBlock | None:
    """Return the block at the start, unless it is ruled out. Refuse a cosmology that none uses."""
    stated = {each.name: each for each in pipeline.parameters if each.section == SECTION}
    amplitudes = [name for name in AMPLITUDES if name in stated]
    if len(amplitudes) > 1 and pipeline.values_filename:  # An old chain's header may have two.
        raise InputError(f"[{SECTION}] sets both {' and '.join(amplitudes[:2])}. Keep one of them.")
    if (run := run_modules(pipeline, pipeline.start_vector())) is None:
        return None
    block, pipeline.clustercal_start = run.block, run
    unused = {x: stated[x] for x in stated if x in OTHER_NAMES and (SECTION, x) not in run.read}
    for name, each in unused.items():
        if each.is_varied():
            raise InputError(f"[{SECTION}] varies {name}, which no module uses. {cure_for(name)}")
    if unused:
        basic = {each.name for each in COSMOLOGY} & {name for _, name in block.keys(SECTION)}
        basic -= {"a_s"} if "sigma_8" in basic and "a_s" not in amplitudes else set()
        values = {name: float(block[SECTION, name]) for name in basic - {"tau", "omega_k"}}
        starts = {name: each.start for name, each in unused.items()}
        blocks.require_agreement(Cosmology(**values), starts)
    if pipeline.values_filename:  # A chain's own run has been checked.
        check_moves(pipeline, run)
    return block


def _is_ours_to_judge(pipeline: LikelihoodPipeline, section: str, name: str) -> bool:
    """Other people's modules may read their parameters only now and then, or not at all."""
    if is_all_ours(pipeline):
        return True
    if section == SECTION:
        names = [each.name for each in COSMOLOGY]
        return name not in names and bool(_near(name, names))
    return section in OTHER_PHYSICS or bool(_near(section, OUR_SECTIONS))


def _refuse_stray(file: str, stray: Key, known: Collection[Key], fault: str) -> None:
    (section, name), cure = stray, "Remove it."
    if section.startswith("cluster_bias") and re.fullmatch(r"b_z\d+_r\d+(_s\d+)?", name):
        cure = (
            "Was it written for other bins? `clustercal init DIR --data FILE` writes values files "
            "that match a data vector."
        )
    elif near := _near(f"[{section}] {name}", [f"[{s}] {n}" for s, n in known]):
        cure = f"Did you mean {near[0]}? If not, remove it."
    raise InputError(f"{file} has [{section}] {name}, which {fault}. {cure}")


def check_parameters(pipeline: LikelihoodPipeline) -> None:
    """Run the pipeline once, and refuse parameters and priors that play no part in it."""
    check_ranges(stages_of(pipeline), {(x.section, x.name): span(x) for x in pipeline.parameters})
    varied = {(each.section, each.name) for each in pipeline.varied_params}
    skipped = [each.data for each in pipeline.modules[: pipeline.shortcut_module]]
    skips_a_bias = any(isinstance(each, Stage) and each.parameters for each in skipped)
    for section, name in sorted(varied, key=lambda key: (key[0] != SECTION, key)):
        if pipeline.shortcut_module and (section in (SECTION, "photoz") or skips_a_bias):
            raise InputError(
                f"[pipeline] shortcut would freeze {name}, which is varied. Remove shortcut: "
                "clustercal's modules cache their slow work themselves."
            )

    given = {(each.section, each.name) for each in pipeline.parameters}
    if (block := _run_once(pipeline)) is not None:
        _check_extra_outputs(pipeline, block)
        _check_every_survey_counts(pipeline, block)
        terms = block.keys("likelihoods") if block.has_section("likelihoods") else []
        refuse_double_counting([name.removesuffix("_like") for _, name in terms])
        read = logged(block, ["READ-OK"])
        known = [*COSMOLOGY, *(each for stage in stages_of(pipeline) for each in stage.parameters)]
        usable = (read & given) | ({(each.section, each.name) for each in known} - given)
        for stray in sorted(given - read - {(SECTION, name) for name in OTHER_NAMES}):
            if _is_ours_to_judge(pipeline, *stray) or (stray in varied and stray[0] == SECTION):
                _refuse_stray("The values file", stray, usable, "no module reads")
    _check_priors(pipeline)


def _check_priors(pipeline: LikelihoodPipeline) -> None:
    given = {(each.section, each.name) for each in pipeline.parameters}
    # To fix a parameter with -v is to set its prior aside. A chain's header cannot tell the two
    # apart, and its run has passed this check or is older than it.
    with redirect_stdout(None):
        values = Inifile(pipeline.values_filename or None)
    fixed = {key for key, text in values if len(text.split()) == 1}
    fixed &= {(each.section, each.name) for each in pipeline.fixed_params}
    for file in pipeline.priors_files:
        label = "The priors file" if isinstance(file, Inifile) else file
        for key in sorted(Prior.load_priors([file])):
            if not (key[0] == SECTION or _is_ours_to_judge(pipeline, *key)):
                continue
            if key in fixed:
                raise InputError(
                    f"{label} has a prior on [{key[0]}] {key[1]}, which {pipeline.values_filename} "
                    "fixes. To vary it, give it a minimum, start and maximum; or remove the prior."
                )
            if key not in given:
                _refuse_stray(label, key, given, "is not in the values file")


def _check_every_survey_counts(pipeline: LikelihoodPipeline, block: DataBlock) -> None:
    listed = pipeline.options.get("pipeline", "likelihoods", fallback="").split()
    for setup in getattr(pipeline, "clustercal_setups", ()):
        for name in set(map(setup.names.likelihood, listed)) - set(listed):
            if block.has_value("likelihoods", f"{name}_like"):
                raise InputError(
                    f"[pipeline] likelihoods lacks {name}, so a survey would not count. Add it, or "
                    "remove that line."
                )


def _check_extra_outputs(pipeline: LikelihoodPipeline, block: DataBlock) -> None:
    written = ["/".join(key) for key in block.keys()]  # noqa: SIM118
    for key, (_, asked) in zip(extra_outputs(pipeline), pipeline.extra_saves, strict=True):
        name = "/".join(key)
        if not block.has_value(*key):
            hint = f"Did you mean {near[0]}?" if (near := _near(name, written)) else "Remove it."
            raise InputError(f"[pipeline] extra_output has {name}, which no module writes. {hint}")
        if (size := np.size(block[key])) != int(asked.partition("#")[2] or 1):
            raise InputError(f"[pipeline] extra_output: {name} has {size} values. Add #{size}.")


def check_fisher_start(pipeline: LikelihoodPipeline) -> None:
    """Refuse a start so near an edge that the Fisher sampler's stencil would leave the prior.

    Refuse also a likelihood that it cannot differentiate.
    """
    block = pipeline.run_parameters(pipeline.start_vector())
    for name in pipeline.likelihood_names if block else ():
        for entry in (f"{name}_theory", f"{name}_inverse_covariance"):
            if not block.has_value("data_vector", entry):
                raise InputError(
                    f"The Fisher sampler cannot use the {name} likelihood, which writes no "
                    f"data_vector/{entry}. `clustercal forecast --pipeline FILE` can."
                )
    reach = 2 * pipeline.options.getfloat("fisher", "step_size", fallback=0.01)
    for each in pipeline.varied_params:
        if not reach <= each.normalize(each.start) <= 1 - reach:
            raise InputError(
                f"{each} starts at {each.start:g}, too near the edge of its range for the Fisher "
                f"sampler, which steps {reach * each.width():.3g} each way. Move the start "
                "inwards, fix the parameter or lower [fisher] step_size."
            )


# --------------------------------------------------------------------------------------------------
# Refuse a pipeline that has two universes. It is run at its start, and again with its parameters
# moved. Each time, whatever the finished block says of the expansion, the growth and the halos must
# be what the clusters were given. So the test is of what modules do, whatever their names or order.

_TABLES = {"distances", "growth_parameters", "matter_power_lin"}
_UNIVERSE = {*_TABLES, "matter_power_nl", SECTION, *OTHER_PHYSICS}
# Where other modules tabulate halos, and the section of ours that does the same job.
_HALO_TABLES = {
    "mass_function": "mass_function",
    "halo_bias": "halo_bias",
    "tinker_bias_function": "halo_bias",
}
# Tensors, the CMB's lensing and BAO's free ruler leave the matter alone.
_WITHOUT_MATTER = ("r_t", "n_t", "a_lens", "alens", "h0rd")
# These depend on the masses and profiles of halos, and not only on P(k).
_HALO_PROBES = {"counts", "cells", "lensing", "profiles"}
# Codes that solve one cosmology agree to well within these, and so do definitions of growth.
_SAME_DISTANCE, _SAME_GROWTH = 0.003, 0.02
_Z_MAX = 3.0  # the redshift up to which tables are compared; BAO reach z = 2.3
_CURE = (
    "Put the modules that make distances and P(k) before clustercal's, and set [clustercal] "
    "power = block"
)


@dataclass
class Run:
    """One run of a pipeline: its block, and what other people's modules did there.

    `read` has all that they read, `read_first` the sections that they read before the clusters
    took their `cosmology`, and `causes` what was read by those that describe the universe.
    `writers` names the last to write each entry. `read_by_us` is what our own modules read.
    """

    block: DataBlock
    cosmology: Cosmology | Universe | None = None
    read: set[Key] = field(default_factory=set)
    read_by_us: set[Key] = field(default_factory=set)
    read_first: set[str] = field(default_factory=set)
    causes: set[Key] = field(default_factory=set)
    writers: dict[Key, str] = field(default_factory=dict)


def logged(block: DataBlock, kinds: Collection[str], since: int = 0) -> set[Key]:
    """Return the entries that a block's log lists under these kinds, such as READ-OK."""
    log = map(block.get_log_entry, range(since, block.get_log_count()))
    return {(entry[1].lower(), entry[2].lower()) for entry in log if entry[0] in kinds}


def _taken_by(stage: Stage, block: DataBlock) -> dict[Key, float]:
    """Return the value that a stage has used for each parameter, given or not."""
    parameters = list(stage.parameters)
    if stage.of_survey(0).uses_cosmology:
        parameters += [each for each in COSMOLOGY if each.name != "tau"]
    return {
        (each.section, each.name): block[each.section, each.name] if given else each.default
        for each in parameters
        # A Boltzmann module may add the other form of the amplitude.
        if (given := block.has_value(each.section, each.name)) or not each.required
    }


def run_modules(pipeline: LikelihoodPipeline, point: FloatArray) -> Run | None:
    """Run the modules and check that they agree, or return None if one rules the point out."""
    run = Run(block := pipeline.build_starting_block(point))
    taken: dict[Key, float] = {}
    ours: set[Key] = set()
    for module in pipeline.modules:
        since = block.get_log_count()
        if module.execute(block) != 0:
            return None
        if isinstance(stage := module.data, Stage):
            run.read_by_us |= logged(block, ["READ-OK"], since)
            taken |= _taken_by(stage, block)
            ours |= logged(block, ["WRITE-OK"], since)
            if run.cosmology is None and stage.of_survey(0).uses_cosmology:
                if stage.setup.shared.power == "block":
                    run.cosmology = blocks.universe_of(block, True, stage.model.context.z_max)
                else:
                    run.cosmology = stage.setup.cosmology(block)
            continue
        read = logged(block, ("READ-OK", "READ-DEFAULT"), since)
        written = logged(block, ("WRITE-OK", "REPLACE-OK"), since)
        if (SECTION, "s_8") in read & ours and (SECTION, "sigma_8") in written - taken.keys():
            raise InputError(
                f"The module {module.name} would make the amplitude from the S_8 that clustercal "
                "writes, in place of a_s. Put it first in [pipeline] modules."
            )
        run.read |= read
        run.read_first |= {section for section, _ in read if run.cosmology is None}
        run.causes |= read if any(section in _UNIVERSE for section, _ in written) else set()
        run.writers |= dict.fromkeys(written, module.name)
        for key in sorted(written & taken.keys()):
            # A later Boltzmann module writes back what it was given, to its own precision.
            if not np.isclose(block[key], taken[key], rtol=2e-3, atol=1e-13):
                raise InputError(
                    f"The module {module.name} changes {key[1]} from {taken[key]:.4g} to "
                    f"{block[key]:.4g} after clustercal has used it. Put it first in [pipeline] "
                    "modules."
                )
    if run.cosmology is not None:
        _refuse_other_physics(run, {section for section, _ in taken})
        _refuse_other_tables(run, run.cosmology)
    return run


def _refuse_other_physics(run: Run, our_sections: Collection[str]) -> None:
    """Refuse what a module says of dark energy, halos and the like, if the clusters ignore it."""
    for (section, name), module in sorted(run.writers.items()):
        if _HALO_TABLES.get(section) in our_sections and f"{section}.{name}" not in PARAMETERS:
            raise InputError(
                f"The module {module} writes {section}/{name}, but clustercal would use its own. "
                f"Remove that module, and choose ours with the option {_HALO_TABLES[section]}."
            )
        # Boltzmann modules write their defaults to these two.
        if section in OTHER_PHYSICS - {"recfast", "halo_model_parameters"} and not (
            isinstance(run.cosmology, Universe) and section in run.read_first
        ):
            raise InputError(
                f"The module {module} writes [{section}], which the clusters would ignore. Remove "
                "it; or list it, then a Boltzmann module that reads it, then clustercal's, and set "
                "[clustercal] power = block."
            )


def _ratios(block: DataBlock, universe: Universe) -> Iterator[tuple[Key, FloatArray, float]]:
    """Yield each of the block's tables over that of `universe`, and how far from 1 it may be."""

    def growth(z: FloatArray) -> FloatArray:
        return np.sqrt(universe.power(np.array([GROWTH_WAVENUMBER]), z)[:, 0])

    def reached(z: FloatArray) -> FloatArray:
        top = min(universe.z[-1], universe.z_power[-1])
        return (z > max(0.01, universe.z_power[0])) & (z < top)

    ours: dict[Key, Callable[[FloatArray], FloatArray]] = {
        ("distances", "h"): lambda z: 1 / universe.distance_slope(z),
        ("distances", "d_m"): universe.distance,
        ("distances", "d_a"): lambda z: universe.distance(z) / (1 + z),
        ("distances", "d_l"): lambda z: universe.distance(z) * (1 + z),
        ("growth_parameters", "f_z"): universe.growth_rate,
        ("growth_parameters", "d_z"): growth,
    }
    # Codes take growth on different scales, and with or without the neutrinos' share of matter.
    omega_nu = block[SECTION, "omega_nu"] if block.has_value(SECTION, "omega_nu") else 0.0
    same_growth = _SAME_GROWTH + 1.5 * omega_nu / universe.omega_m
    for (section, name), function in ours.items():
        if block.has_value(section, name) and (rows := reached(z := block[section, "z"])).any():
            ratio = block[section, name][rows] / function(z[rows])
            ratio /= ratio[0] if name == "d_z" else 1  # Codes normalise it in several ways.
            yield (section, name), ratio, _SAME_DISTANCE if section == "distances" else same_growth
    if block.has_value("matter_power_lin", "p_k"):
        z, k_h, power = block.get_grid("matter_power_lin", "z", "k_h", "p_k")
        # Halos form from these scales.
        if (rows := reached(z)).any() and (columns := (k_h > 0.01) & (k_h < 1)).any():
            expected = universe.power(k_h[columns] * universe.h0, z[rows]) * universe.h0**3
            yield ("matter_power_lin", "p_k"), power[rows][:, columns] / expected, _SAME_GROWTH


def _refuse_other_tables(run: Run, cosmology: Cosmology | Universe) -> None:
    if not any(section in _TABLES for section, _ in run.writers):
        return
    if isinstance(cosmology, Cosmology):
        cosmology = camb_universe(cosmology, _Z_MAX, total_matter=True)
    for key, ratio, allowed in _ratios(run.block, cosmology):
        if not (error := np.abs(ratio - 1).max()) <= allowed:
            module = run.writers.get(key, "that wrote it")
            raise InputError(
                f"{'/'.join(key)}, from the module {module}, differs by {error:.1%} from that of "
                f"the clusters' cosmology. {_CURE}. All tables must be of one cosmology, in the "
                "standard library's units."
            )


def _run_moved(pipeline: LikelihoodPipeline, moved: Collection[Parameter]) -> Run | None:
    """Run with these parameters across their priors from the start, or as far as is allowed."""
    start, step = pipeline.start_vector(), np.zeros(pipeline.nvaried)
    for index, each in enumerate(pipeline.varied_params):
        if each in moved:
            ends = np.array([each.denormalize_from_prior(x) for x in (0.2, 0.8)]) - each.start
            step[index] = ends[np.argmax(np.abs(ends))]
    runs = (run_modules(pipeline, start + share * step) for share in (1, 0.5, 0.2))
    return next(filter(None, runs), None)


def _differs(first: Run, second: Run, *tables: str) -> bool:
    """Say whether two runs gave the clusters other cosmologies, or other such `tables`."""
    a, b = first.cosmology, second.cosmology
    if not isinstance(a, Universe):
        return a != b
    return any(not np.array_equal(getattr(a, name), getattr(b, name)) for name in tables)


def _refuse_unfelt(given: Parameter, start: Run, moved: Run, probes: Collection[str]) -> None:
    """Refuse a parameter of the universe that the clusters do not feel, or feel only in part."""
    where, nonlinear = f"[{given.section}] {given.name} is varied", ("matter_power_nl", "p_k")
    if _differs(start, moved, "hubble", "linear"):
        return
    if _differs(start, moved, "nonlinear"):
        if probes:
            raise InputError(
                f"{where} and changes the non-linear P(k), but not the halos from which clustercal "
                f"predicts {' and '.join(probes)}. Fix it, or fit only the clusters' clustering."
            )
        return
    changes_power = start.block.has_value(*nonlinear) and not np.array_equal(
        start.block[nonlinear], moved.block[nonlinear]
    )
    if changes_power or (given.section in _UNIVERSE and given.name not in _WITHOUT_MATTER):
        raise InputError(
            f"{where} for other modules, but the clusters would ignore it. {_CURE}; or fix it. If "
            "it has no effect on distances or matter, give it a section of its own."
        )


def check_moves(pipeline: LikelihoodPipeline, start: Run) -> None:
    """Refuse modules that agree with the clusters at the `start`, but not elsewhere."""
    ours = {(SECTION, name) for name in (*OTHER_NAMES, *(each.name for each in COSMOLOGY))}
    physics = start.causes | {key for key in start.read if key[0] in _UNIVERSE}
    varied = pipeline.varied_params if start.cosmology is not None else []
    # Those that we know can move together. Each of the others must show its own effect.
    known = [each for each in varied if (each.section, each.name) in ours]
    if known and any(section in _UNIVERSE for section, _ in start.writers):
        _run_moved(pipeline, known)
    probes = {x for each in pipeline.clustercal_setups for x in each.model.parts} & _HALO_PROBES
    for each in varied:
        if (each.section, each.name) in physics - ours and (moved := _run_moved(pipeline, [each])):
            _refuse_unfelt(each, start, moved, sorted(probes))
