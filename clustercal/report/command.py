"""Put the report together, in the order in which it is read."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from clustercal.config import parse_config
from clustercal.report import fit_figures, listings, posterior_figures, survey_figures
from clustercal.report.nulls import BetweenSlices, NullTest
from clustercal.report.page import Finding, Item, Section, page_outputs, write_page
from clustercal.report.results import Result, load_results, pipeline_options
from clustercal.report.verdict import chain_summary, findings, null_findings


def _verdict(results: Sequence[Result], tests: Sequence[NullTest]) -> list[Finding]:
    found = []
    for result in results:
        found += [Finding(f"{result.label}:")] * (len(results) > 1) + findings(result)
    notes = [Finding(note, "caution") for note in results[0].posterior.data.survey.notes]
    if about_data := null_findings(tests) + notes:
        found += [Finding(f"The data of {results[0].label}:")] * (len(results) > 1) + about_data
    return found


def _details(
    results: Sequence[Result], between: BetweenSlices | None, tests: Sequence[NullTest]
) -> list[Section]:
    first = results[0]
    data, digest = first.posterior.data, first.file.metadata["clustercal_data"]
    alike = [each for each in results if each.file.metadata["clustercal_data"] == digest]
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
        *listings.null_table(tests),
        *([fit_figures.between_slices_plot(between)] if between else []),
        *survey_figures.trends_plot(data.survey),
        *survey_figures.abundance_plot(data),
    ]
    survey: list[Item] = [
        *listings.survey_items(data),
        *survey_figures.footprint_plot(data.survey),
        survey_figures.redshift_plot(data),
        *survey_figures.delta_plot(data.survey),
    ]
    return [
        Section("Mass and richness", posterior_figures.relation_plot(results)),
        Section("Parameters", parameters),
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
    between, tests = results[0].between_slices, results[0].null_tests
    verdict = _verdict(results, tests)
    print(*(finding.text for finding in verdict), sep="\n")
    for table in listings.parameter_tables(results):
        print(f"\n{table.caption}\n{table.text}", flush=True)
    chains = [chain_summary(result) for result in results]
    summary = chains[0] | {
        "null_tests": [asdict(test) | {"p_value": test.p_value} for test in tests],
        "chains": chains,
    }
    title = f"Cluster calibration: {', '.join(result.label for result in results)}"
    sections = [Section("Verdict", verdict), *_details(results, between, tests)]
    write_page(outputs, title, sections, summary)
    print(f"\nWrote {folder / 'index.html'}, with summary.json, figures/ and tables/ beside it.")
