"""Simulated data vectors: a pipeline's model in the place of its data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from clustercal.config import parse_config
from clustercal.data import DataSet, read_datavector
from clustercal.data.dataset import NOISELESS, SIMULATED, STORAGE
from clustercal.data.files import is_ours, replace_datavector
from clustercal.errors import InputError
from clustercal.host.pipeline import load_pipeline, set_up
from clustercal.inference.posterior import Posterior
from clustercal.inference.stages import LikelihoodStage
from clustercal.inference.surveys import survey_block


def _without_measurements(data: DataSet) -> DataSet:
    """Keep the samples, and nothing that a fit or a null test could take for simulated."""
    records = {name: getattr(DataSet, name) for name in STORAGE if name in vars(data)}
    del records["counts_covariance"]  # Like all errors, it stays the survey's.
    # With no area, the real counts cannot be fitted.
    survey = replace(data.survey, area=None, trends=(), abundances=(), edge_from_clusters=False)
    return replace(data, **records, cross_covariance=None, survey=survey)


def _at_start(posterior: Posterior, seed: int | None) -> list[DataSet]:
    """Return each survey's fitted statistics at the start of the values file."""
    block, simulated = posterior.evaluator.run(posterior.start), []
    for number, survey in enumerate(posterior.surveys):
        data = _without_measurements(survey.data)
        given, drawn = survey.setup.covariance, {}
        if given and seed is not None:
            drawn = given.noise(np.random.default_rng([seed, number]))
        for place, stage in enumerate(survey.stages, 1):
            if isinstance(stage, LikelihoodStage) and (stage.per_survey or number == 0):
                own = None if seed is None else np.random.default_rng([seed, number, place])
                rng = drawn.get(stage.likelihood.name, own)
                data = stage.simulate(survey_block(block, survey.naming), data, rng)
        truth = survey.fixed | dict(zip(survey.names, survey.start.tolist(), strict=True))
        simulated.append(replace(data, truth=truth))
    return simulated


def _check_outputs(paths: Sequence[Path], surveys: int) -> None:
    if not len(paths) == len({each.resolve() for each in paths}) == surveys:
        raise InputError(f"The pipeline fits {surveys} data file(s). Give --output one for each.")
    for path in filter(Path.exists, paths):
        if not (is_ours(path) and SIMULATED in read_datavector(path).origin):
            raise InputError(
                f"{path} exists and is not a simulated data vector, so it will not be overwritten. "
                "Choose another --output."
            )


def run(
    pipeline: str,
    output: Sequence[str],
    seed: int | None = None,
    overrides: Sequence[str] = (),
    variables: Sequence[str] = (),
) -> None:
    """Write the statistics that a pipeline fits, at the start of its values; with a seed, noisy.

    With no noise, counts in cells keep their true variance, and a fit averages ln L over the noise.
    The errors stay the survey's, and the priors stay where they are. Statistics that the pipeline
    does not fit are dropped, and simulated lensing masses take the place of a `lensing_file`. The
    model is CAMB's own, so chi2 at the truth is 0 with `power = camb`, and the surrogate's error
    otherwise.
    """
    if seed is not None and seed < 0:
        raise InputError(f"--seed {seed} is negative. Give a whole number from 0.")
    options, values = (parse_config("", each).settings for each in (overrides, variables))
    setups = getattr(set_up(pipeline, options, values), "clustercal_setups", ())
    if any(each.shared.power == "surrogate" for each in setups):
        # One point needs no training, and a fit of the result then tests the surrogate too.
        options["clustercal.power"] = "camb"
    posterior = load_pipeline(pipeline, options, values)
    _check_outputs(paths := list(map(Path, output)), len(posterior.surveys))
    # The other statistics' models weigh the samples by their counts, so they must follow the
    # simulated counts, as a fit's will.
    simulated = _at_start(posterior, seed)
    both = [
        (survey.data, x.samples) for survey, x in zip(posterior.surveys, simulated, strict=True)
    ]
    if any(data.samples is not samples for data, samples in both):
        sources = [replace(data, samples=samples) for data, samples in both]
        simulated = _at_start(load_pipeline(pipeline, options, values, sources), seed)
    made = NOISELESS if seed is None else f"{SIMULATED} with the noise of seed {seed}"
    fitted = [x.likelihood.name for x in posterior.stages if isinstance(x, LikelihoodStage)]
    for path, data in zip(paths, simulated, strict=True):
        origin = f"{made}, by {Path(pipeline).name}, on the bins of: {data.origin}"
        kept = replace_datavector(path, replace(data, origin=origin))
        print(f"Wrote {path}: {', '.join(fitted)}, {made}.")
        if kept:
            print(f"The data vector that it replaced is kept as {kept}")
    if posterior.evaluator.run_others:
        print("The data of other people's modules are not simulated.")
