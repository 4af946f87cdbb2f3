"""Put the report together, in the order in which it is read."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from clustercal.errors import InputError
from clustercal.files import Outputs
from clustercal.inference.chains import ChainPaths
from clustercal.inference.posterior import Settings
from clustercal.report import data_figures, listings, mass_figures, posterior_figures
from clustercal.report.figures import Style, styled
from clustercal.report.page import Finding, Item, Plot, Sections, page_outputs, write_page
from clustercal.report.results import AT_EDGE, BY_PRIOR, Result, load_results, same_data
from clustercal.report.tables import Table, as_formula, symbol
from clustercal.report.verdict import failures, findings, null_tests, prior_pulls, worst_first
from clustercal.statistics.base import all_statistics


def _named(moments: Mapping[str, tuple[float, float]]) -> dict[str, Any]:
    return {name: {"mean": mean, "sd": sd} for name, (mean, sd) in moments.items()}


def _survey_summary(result: Result) -> dict[str, Any]:
    quotable, biases = result.relation and not failures(result.whole or result), None
    if result.biases is not None:
        columns = zip(result.posterior.data.samples, result.biases.T, strict=True)
        biases = _named({sample.name: (x.mean(), x.std()) for sample, x in columns})
    return {
        "data_file": result.posterior.data_file,
        "null_tests": [asdict(test) | {"p_value": test.p_value} for test in null_tests(result)],
        "mass_at_pivot": result.headline if quotable else None,
        "ln_mass_at_pivot": _named(result.masses_at_pivot) if quotable else {},
        "against_shared_relation": (test := result.against_shared) and test._asdict(),
        "bias": biases,
    }


def chain_summary(result: Result) -> dict[str, Any]:
    """Return the entry of one chain in summary.json."""
    chain, fit = result.chain, result.fit
    pulls, evidence = prior_pulls(result) if chain.converged else {}, listings.log_evidence(result)
    summary: dict[str, Any] = {
        "chain": str(result.file.path),
        "sampler": chain.sampler,
        "blind": result.posterior.data.blind,
        "quotable": not failures(result),
        "failures": failures(result),
        "reproduces": result.reproduces or None,
        "converged": chain.converged,
        "problem": chain.problem,
        "chi2": fit.chi2 if result.posterior.likelihoods_with("chi2") else None,
        "dof": fit.dof,
        "p_value": result.p_value if chain.converged else None,
        "posterior_predictive": result.predictive_p,
        "log_evidence": evidence[0],
        "log_evidence_sd": evidence[1],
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
        "derived": _named(result.derived),
        "cautions": [each.text for each in findings(result) if each.kind in ("caution", "failure")],
    }
    surveys = [_survey_summary(each) for each in result.surveys]
    return summary | surveys[0] | {"surveys": surveys}


def getdist_files(result: Result, root: str) -> dict[str, str]:
    """Return the text of a chain's files in GetDist's format, without burn-in, by name."""
    chain = result.chain
    columns, weights = result.columns
    if len(weights) < len(chain.weights):  # Only the first of several files gives derived columns.
        columns = dict(zip(chain.names, chain.samples.T, strict=True))
    # A walker that stays put repeats its row, which GetDist writes once with a greater weight.
    _, first, row = np.unique(chain.samples, axis=0, return_index=True, return_inverse=True)
    table = np.column_stack([-chain.log_posterior, *columns.values()])[first]
    table = np.c_[np.bincount(row, chain.weights / chain.weights.max()), table][np.argsort(first)]
    note = "BLIND. " * result.posterior.data.blind + "Not to be quoted." * bool(failures(result))
    np.savetxt(text := io.StringIO(), table, "%.9g", header=note.strip())
    labels = (f"{x}{'*' * (x not in chain.names)}\t{as_formula(symbol(x))}\n" for x in columns)
    ranges = zip(chain.names, result.posterior.lower, result.posterior.upper, strict=True)
    return {
        f"{root}.txt": text.getvalue(),
        f"{root}.paramnames": "".join(labels),
        f"{root}.ranges": "".join(f"{name} {low} {high}\n" for name, low, high in ranges),
    }


def verdict(results: Sequence[Result]) -> list[Finding]:
    """Return the findings on all chains, the worst first."""
    return worst_first(
        Finding(f"{result.label}: " * (len(results) > 1) + each.text, each.kind)
        for result in results
        for each in findings(result)
    )


def _of_first_data(results: Sequence[Result]) -> dict[str, list[Item]]:
    """Return what each section shows of the first result's survey alone."""
    first = results[0]
    data = first.posterior.data
    alike = [each for each in results if same_data(each, first)]
    whose = f"From here on, the data are those of {first.label}. Other chains fit other data."
    sections: dict[str, list[Item]] = {
        "Biases": [*mass_figures.bias_plot(results, alike)],
        "Data and model": [Finding(whose)] * (len(alike) < len(results)),
        "Null tests": [*data_figures.trends_plot(data), *data_figures.abundance_plot(data)],
        "Survey": [
            *listings.survey_items(data),
            *data_figures.footprint_plot(data),
            *data_figures.redshift_plot(data),
            *data_figures.delta_plot(data),
        ],
    }
    for statistic in all_statistics():
        for title, plots in statistic.data_figures(results, alike).items():
            sections[title] += plots
    return sections


def _numbered(item: Item, number: int) -> Item:
    if not isinstance(item, Plot | Table):
        return item
    name = item.name + f"_survey{number}" * (number > 1)
    return replace(item, name=name, caption=f"Survey {number}. {item.caption}")


def _sections(results: Sequence[Result], chosen: Sequence[str]) -> Sections:
    surveys = [survey for each in results for survey in each.surveys]
    sections: dict[str, list[Item]] = {
        "Verdict": [*verdict(results)],
        "Mass and richness": [listings.mass_table(surveys), *mass_figures.relation_plot(surveys)],
        "Cosmology": [*posterior_figures.cosmology_plot(results)],
        "Along the line of sight": [],
        "Parameters": [
            *listings.for_each(results, listings.reproduction_table),
            *listings.for_each(results, listings.parameter_table),
            *posterior_figures.corner_plots(results, chosen),
            *posterior_figures.marginals_plot(results),
            *(x for n, r in enumerate(results, 1) for x in posterior_figures.trace_plot(r, n)),
        ],
        "Evidence and tension": listings.comparison_items(results),
        "Biases": [*listings.for_each(surveys, listings.bias_table)],
        "Data and model": [listings.chi2_table(results)],
        "Null tests": [listings.null_table(each, number) for number, each in enumerate(surveys, 1)],
        "Survey": [],
        "Settings and versions": listings.settings_items(results),
        "What to cite": listings.citations(results),
    }
    for title, plots in data_figures.fit_figures(results).items():
        sections[title] += plots
    for index, survey in enumerate(results[0].surveys):
        views = [each.surveys[index] if same_data(each, survey) else each for each in results]
        for title, items in _of_first_data(views).items():
            sections[title] += [_numbered(x, index + 1) for x in items] if survey.whole else items
    return sections


def write_report(
    chains: ChainPaths,
    output: str | Path,
    options: Settings | None = None,
    *,
    labels: Sequence[str] | None = None,
    parameters: Sequence[str] = (),
    style: Style = None,
) -> None:
    """Do what `clustercal report` does: print the verdict and the constraints, and write the page.

    Parameters
    ----------
    chains, options, labels
        As for `load_results`.
    output
        The folder for index.html, summary.json, figures/, tables/ and getdist/.
    parameters
        Those of the corner plot, as ``section.name`` or ``name``. They may be derived ones.
    style
        A Matplotlib style: its name, its file or a dictionary of settings.

    Examples
    --------
    >>> clustercal.write_report(
    ...     "output/sdss_dr8_emcee.txt", "report", labels=["SDSS"], parameters=["ln_a", "alpha"]
    ... )
    Mean M200m = ...
    """
    with styled(style):
        outputs = page_outputs(Path(output), "report")
        results = load_results(chains, options, labels)
        if len({each.posterior.data.blind_tag for each in results} - {""}) > 1:
            raise InputError(
                "These chains' data were blinded with different phrases, so comparing them would "
                "show the shifts. Measure all with one [blinding] phrase, or report each alone."
            )
        _write(results, outputs, posterior_figures.chosen_parameters(results, parameters))
    page = outputs.folder / "index.html"
    print(f"\nWrote {page}, with summary.json, figures/, tables/ and getdist/.")


def _write(results: Sequence[Result], outputs: Outputs, chosen: Sequence[str]) -> None:
    print(*(finding.text for finding in verdict(results)), sep="\n")
    surveys = [survey for each in results for survey in each.surveys]
    tables = listings.for_each(results, listings.parameter_table)
    tables += listings.for_each(results, listings.reproduction_table)
    for table in filter(None, [*tables, listings.mass_table(surveys)]):
        print(f"\n{table.caption}\n{table.text}", flush=True)
    chains = [chain_summary(result) for result in results]
    summary = chains[0] | {"evidence_ratios": listings.evidence_ratios(results)}
    summary |= {"tensions": listings.tensions(results), "chains": chains}
    title = f"Cluster calibration: {', '.join(result.label for result in results)}"
    sections = _sections(results, chosen)
    texts: dict[str, str] = {}
    for number, result in enumerate(results, 1):
        # GetDist would take chain_2.txt for more samples of the first chain.
        if not result.is_point:
            texts |= getdist_files(result, f"getdist/chain{number if number > 1 else ''}")
    write_page(outputs, title, sections, summary, texts, blind=any(x["blind"] for x in chains))
