"""Put the report together, in the order in which it is read."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from clustercal.config import parse_config
from clustercal.report import fit_figures, listings, posterior_figures, survey_figures
from clustercal.report.comparison import (
    comparison_items,
    evidence_ratios,
    log_evidence,
    same_data,
    tensions,
)
from clustercal.report.footprint import footprint_plot
from clustercal.report.page import Finding, Item, Section, page_outputs, write_page
from clustercal.report.results import AT_EDGE, BY_PRIOR, Result, load_results, pipeline_options
from clustercal.report.verdict import failures, findings, prior_pulls, worst_first


def chain_summary(result: Result) -> dict[str, Any]:
    """Return the entry of one chain in summary.json."""
    chain, fit, biases = result.chain, result.fit, result.biases
    pulls, evidence = prior_pulls(result) if chain.converged else {}, log_evidence(result)
    summary: dict[str, Any] = {
        "chain": str(result.file.path),
        "sampler": chain.sampler,
        "blind": result.posterior.data.blind,
        "quotable": not failures(result),
        "failures": failures(result),
        "converged": chain.converged,
        "problem": chain.problem,
        "chi2": fit.chi2 if result.posterior.likelihoods_with("chi2") else None,
        "dof": fit.dof,
        "p_value": result.p_value if chain.converged else None,
        "posterior_predictive": result.predictive_p,
        "log_evidence": evidence[0],
        "log_evidence_sd": evidence[1],
        "null_tests": [asdict(test) | {"p_value": test.p_value} for test in result.null_tests],
        "parameters": {
            name: {
                "mean": chain.mean[index],
                "sd": result.sd[index],
                "ess": chain.ess[index],
                "best": fit.point[index],
                "truth": result.truth.get(name),
                "at_prior_edge": result.roles[name] == AT_EDGE,
                "set_by_prior": result.roles[name] == BY_PRIOR,
                "prior_pull": pulls.get(name),
            }
            for index, name in enumerate(chain.names)
        },
        "derived": {name: {"mean": mean, "sd": sd} for name, (mean, sd) in result.derived.items()},
        "mass_at_pivot": None,
        "bias": None,
        "cautions": [each.text for each in findings(result) if each.kind in ("caution", "failure")],
    }
    if result.relation:
        values = (*result.relation.pivot, *result.relation.at_pivot)
        summary["mass_at_pivot"] = dict(
            zip(("richness", "z", "ln_m200m", "sd"), values, strict=True)
        )
    if biases is not None:
        summary["bias"] = {
            sample.name: {"mean": column.mean(), "sd": column.std()}
            for sample, column in zip(result.posterior.data.samples, biases.T, strict=True)
        }
    return summary


def verdict(results: Sequence[Result]) -> list[Finding]:
    """Return the findings on all chains, the worst first."""
    return worst_first(
        Finding(f"{result.label}: " * (len(results) > 1) + each.text, each.kind)
        for result in results
        for each in findings(result)
    )


def _details(results: Sequence[Result]) -> list[Section]:
    first = results[0]
    data, between = first.posterior.data, first.between_slices
    alike = [each for each in results if same_data(each, first)]
    whose = f"From here on, the data are those of {first.label}. Other chains fit other data."
    parameters: list[Item] = [
        *listings.parameter_tables(results),
        *posterior_figures.corner_plots(results),
        *posterior_figures.marginals_plot(results),
    ]
    for number, result in enumerate(results, 1):
        parameters += posterior_figures.trace_plot(result, number)
    fit: list[Item] = [
        *listings.chi2_table(results),
        *fit_figures.likelihood_plots(results),
        *[Finding(whose)] * (len(alike) < len(results)),
    ]
    if any("wtheta" in each.posterior.likelihoods for each in alike):
        fit += [*fit_figures.wtheta_plots(results, alike), fit_figures.correlation_plot(alike)]
    biases: list[Item] = [
        *listings.bias_tables(results),
        *posterior_figures.bias_plot(results, alike),
    ]
    nulls: list[Item] = [
        *(
            table
            for n, each in enumerate(results, 1)
            for table in listings.null_table(each, f"_{n}" * (n > 1))
        ),
        *([fit_figures.between_slices_plot(between)] if between else []),
        *survey_figures.trends_plot(data.survey),
        *survey_figures.abundance_plot(data),
    ]
    survey: list[Item] = [
        *listings.survey_items(data),
        *footprint_plot(data.survey),
        survey_figures.redshift_plot(data),
        *survey_figures.delta_plot(data),
    ]
    return [
        Section("Mass and richness", posterior_figures.relation_plot(results)),
        Section(
            "Along the line of sight",
            [
                plot
                for n, each in enumerate(results, 1)
                for plot in fit_figures.line_of_sight_plot(each, n)
            ],
        ),
        Section("Parameters", parameters),
        Section("Evidence and tension", comparison_items(results)),
        Section("Biases", biases),
        Section("Data and model", fit),
        Section("Null tests", nulls),
        Section("Survey", survey),
        Section("Settings and versions", listings.settings_items(results)),
        Section("What to cite", listings.citations(results)),
    ]


def report(paths: Sequence[str | Path], folder: Path, overrides: Sequence[str]) -> None:
    """Print the verdict and the constraints, then write the page."""
    outputs = page_outputs(folder, "report")
    options = pipeline_options(parse_config("", overrides))
    results = load_results(paths, options)
    print(*(finding.text for finding in verdict(results)), sep="\n")
    for table in listings.parameter_tables(results):
        print(f"\n{table.caption}\n{table.text}", flush=True)
    chains = [chain_summary(result) for result in results]
    summary = chains[0] | {
        "evidence_ratios": evidence_ratios(results),
        "tensions": tensions(results),
        "chains": chains,
    }
    title = f"Cluster calibration: {', '.join(result.label for result in results)}"
    sections = [Section("Verdict", verdict(results)), *_details(results)]
    write_page(outputs, title, sections, summary, blind=any(each["blind"] for each in chains))
    print(f"\nWrote {folder / 'index.html'}, with summary.json, figures/ and tables/ beside it.")
