"""The biases of clusters split by member concentration: measured, and in three models."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from clustercal import measure
from clustercal.arrays import FloatArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.data import DataSet, DeltaSummary, make_nodes
from clustercal.errors import InputError
from clustercal.files import shipped_root, write_text
from clustercal.host.pipeline import PipelinePosterior as Posterior
from clustercal.host.pipeline import load_pipeline
from clustercal.host.stage import Stage
from clustercal.inference.fitting import best_fit
from clustercal.measure.selection import Labels, sample_labels, select_clusters
from clustercal.report.results import fitted_rows, module_section
from clustercal.report.verdict import covariance_findings
from clustercal.selection.mass_richness import PIVOT_RICHNESS, MassRichness, mean_log_mass
from clustercal.studies import fits
from clustercal.studies.study import Json, Study

INTRINSIC_SCATTER = 0.3
_FEWEST_FOR_SCATTER = 10
_BIAS = ("cluster_bias", "bias")


def maximally_correlated_log_mass(
    clusters: Catalogue, summary: DeltaSummary, relation: MassRichness
) -> FloatArray:
    """Return ln M of each cluster if Delta accounted for all of its scatter.

    Notes
    -----
    Baxter et al. (2016), Eqs. 34 and 35.
    """
    richness, z, delta = (clusters[name].astype(float) for name in ("richness", "z", "delta"))
    full = summary.counts.sum(axis=1) >= _FEWEST_FOR_SCATTER
    sigma_delta = np.interp(richness, summary.richness[full], summary.scatter[full])
    sigma = np.sqrt(INTRINSIC_SCATTER**2 + relation.alpha**2 / richness)
    mean = mean_log_mass(richness, z, replace(relation, sigma=sigma))
    return mean + delta / sigma_delta * sigma


def _pipeline(study: Study, data: DataSet, free: bool, values: Mapping[str, Any]) -> Posterior:
    """Set up the pipeline on other samples: its w_M, then its own biases or `free` ones."""
    base = study.base
    modules = {module.name: module for module in base.pipeline.modules}
    last = module_section(base, "matter_w" if free else "mass_richness")
    names = list(modules)[: list(modules).index(last) + 1]
    dropped = [
        m.data for name, m in modules.items() if name not in names and isinstance(m.data, Stage)
    ]
    unread = {f"{each.section}.{each.name}" for stage in dropped for each in stage.parameters}
    held = {name.replace("--", "."): x for name, x in base.fixed.items()} | fits.nuisances(base)
    held = {k: x for k, x in held.items() if k not in unread and not k.startswith("cluster_bias.")}
    lines = sorted((*key.split(".", 1), value) for key, value in {**held, **values}.items())
    write_text(
        path := study.scratch / "values.ini",
        "".join(
            f"[{section}]\n" + "".join(f"{name} = {value}\n" for _, name, value in group)
            for section, group in groupby(lines, lambda line: line[0])
        ),
    )
    # Under new names, so that cuts on the pipeline's own pairs of samples stay behind.
    added = {"delta_bins_bias": "free_bias"} if free else {}
    added["delta_bins_fit"] = "wtheta_like"
    options: Json = {
        f"{name}.file": Path(shipped_root(), "modules", module, f"clustercal_{module}.py")
        for name, module in added.items()
    }
    ini, likelihood = base.pipeline.options, module_section(base, "wtheta_like")
    for key in ("covariance", "correction", "theta_min", "theta_max"):
        if ini.has_option(likelihood, key):
            options[f"delta_bins_fit.{key}"] = ini.get(likelihood, key)
    options |= {
        "pipeline.modules": [*names, *added],
        "pipeline.values": path,
        "pipeline.priors": "",
        "pipeline.likelihoods": "wtheta",
        "pipeline.extra_output": "",
    }
    return load_pipeline(study.pipeline, study.options | options | study.on(data))


def _with_masses(
    data: DataSet, clusters: Catalogue, sample: Labels, richness: FloatArray
) -> DataSet:
    """Return the data vector with other richnesses, which stand for the clusters' masses."""
    z, weight = clusters["z"].astype(float), clusters["weight"]
    samples = []
    for number, each in enumerate(data.samples):
        rows = sample == number
        nodes = make_nodes(richness[rows], z[rows], (z[rows].min(), z[rows].max()), weight[rows])
        samples.append(replace(each, nodes=nodes))
    return replace(data, samples=tuple(samples))


def measure_delta_bins(
    study: Study, settings: measure.Settings, relation: dict[str, float]
) -> Json:
    """Measure and fit the biases of the split samples, and predict them from a fitted relation.

    The predictions come from the pipeline's own modules. `plain` is the mean of b(richness, z),
    `times_delta` that of Delta b(richness, z), and `maximal` that of b(M) with Eq. 34's masses.
    """
    inputs = measure.read_inputs(settings)
    if inputs.clusters.delta is None and inputs.clusters.member_radius is None:
        raise InputError(
            f"{settings.clusters.file} has no member concentration Delta. Give its members with "
            "-p measure.members.file=FILE, or its column with -p measure.clusters.delta=NAME."
        )
    data = measure.measure_catalogue(inputs, settings)
    free = {f"cluster_bias.b_{sample.name}": "-10.0 3.0 40.0" for sample in data.samples}
    fit = best_fit(posterior := _pipeline(study, data, True, free))
    order = [fit.names.index(name.replace(".", "--")) for name in free]

    values: Json = {f"mass_richness.{name}": x for name, x in relation.items()}
    values |= {"assembly_bias.mean_delta": 0.0, "assembly_bias.c1": "0.0 0.0 1.0"}
    plain, with_delta = _pipeline(study, data, False, values).outputs([[0.0], [1.0]], _BIAS)[0]

    assert data.survey.delta is not None
    clusters, bins = select_clusters(inputs.clusters, inputs.footprint, settings)
    ln_mass = maximally_correlated_log_mass(
        clusters, data.survey.delta, MassRichness(**relation, sigma=0.0)
    )
    # With a slope of 1 and no scatter, evolution or projections, a richness is a mass.
    richness = PIVOT_RICHNESS * np.exp(ln_mass - relation["ln_a"])
    values |= {"mass_richness.alpha": 1.0, "mass_richness.beta": 0.0, "mass_richness.sigma": 0.0}
    values |= {"projection.f": 0.0}
    weighed = _with_masses(data, clusters, sample_labels(clusters, bins)[0], richness)
    [maximal] = _pipeline(study, weighed, False, values).outputs([0.0], _BIAS)
    sz = data.survey.sz_delta
    return {
        "bias": fit.point[order],
        "covariance": fit.covariance[np.ix_(order, order)],
        "cautions": [each.text for each in covariance_findings(fitted_rows(posterior))],
        "chi2": fit.chi2,
        "dof": fit.dof,
        "plain": plain,
        "times_delta": with_delta - plain,
        "maximal": maximal,
        "bin": [sample.split_index for sample in data.samples],
        "count": [sample.count for sample in data.samples],
        "delta": [sample.nodes.delta.sum() for sample in data.samples],
        "edges": [clusters["delta"].min(), *bins.split_edges[1:-1], clusters["delta"].max()],
        "sz": sz and {"count": sz.count, "mean": sz.mean, "error": sz.error},
    }
