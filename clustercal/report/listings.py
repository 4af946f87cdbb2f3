"""The report's tables, of each chain and of one against another; its settings and citations."""

import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import chdtrc, logsumexp, ndtri

from clustercal.arrays import SQUARE_DEGREE, FloatArray
from clustercal.data import DataSet
from clustercal.data.dataset import shown_count
from clustercal.halos.profiles import CONCENTRATION_ERROR, CRITICAL_OVERDENSITIES
from clustercal.inference.chains import NESTED_SAMPLERS
from clustercal.parameters import COSMOLOGY_SECTION
from clustercal.report.page import Finding, Item, Listing
from clustercal.report.relation import (
    POWER_LAW,
    all_relations,
    has_power_law,
    is_catalogue,
    published_relations,
    published_results,
)
from clustercal.report.results import AT_EDGE, BOOST, BY_PRIOR, CLUSTERING, Result, same_data
from clustercal.report.tables import (
    CODE_NAME,
    Table,
    interval,
    numbered,
    probability,
    richness_bin,
    signed,
    symbol,
    with_error,
    with_unit,
)
from clustercal.report.verdict import null_tests, unquotable_label
from clustercal.statistics.base import STATISTICS, statistic_class

_SAMPLERS = {
    "emcee": "emcee: Foreman-Mackey et al. (2013)",
    "zeus": "zeus: Karamanis, Beutler & Peacock (2021)",
    "nautilus": "nautilus: Lange (2023)",
    "dynesty": "dynesty: Speagle (2020)",
    "multinest": "MultiNest: Feroz, Hobson & Bridges (2009)",
    "polychord": "PolyChord: Handley, Hobson & Lasenby (2015)",
}
_CALIBRATIONS = {
    "photoz": "photo-z calibration",
    "galaxy_photoz": "the galaxies' photo-z calibration",
    "boost_prior": "prior on the boost",
}
_HALO_FITS = {
    "tinker10": "Halo bias: Tinker et al. (2010)",
    "sheth01": "Halo bias: Sheth, Mo & Tormen (2001)",
    "castro24": "Halo bias: Castro et al. (2024)",
}
_MASS_FUNCTIONS = {
    "tinker08": "Tinker et al. (2008)",
    "tinker10": "Tinker et al. (2010)",
}
_CORRECTIONS = {
    "hartlap": "Hartlap, Simon & Schneider (2007)",
    "sellentin": "Sellentin & Heavens (2016)",
    "percival": "Percival et al. (2022)",
}


def _suffix(results: Sequence[Result], index: int) -> str:
    return f"_{index + 1}" if len(results) > 1 else ""


def parameter_tables(results: Sequence[Result]) -> list[Table]:
    """Return the counterpart of Table 1 for each converged chain, or a sampler's single point."""
    tables = []
    for index, result in enumerate(results):
        chain = result.chain
        columns = {
            "Parameter": [with_unit(name) for name in chain.names],
            "Prior": [prior.text for prior in result.priors.values()],
        }
        values = list(map(with_error, chain.mean, result.sd))
        if result.is_point:
            name, columns["Point"] = "point", values
            caption = f"The point of {result.label}, with Gaussian errors. It is not a posterior."
        elif chain.converged:
            name, columns["Posterior"] = "parameters", values
            caption = f"Priors and posteriors (mean ± standard deviation) of {result.label}"
            caption += f"{unquotable_label(result)}."
        else:
            continue
        if (truth := result.truth).keys() & set(chain.names):
            columns["Truth"] = [f"{truth[n]:.4g}" if n in truth else "" for n in chain.names]
        if any(result.roles.values()):
            words = {AT_EDGE: "at the prior's edge", BY_PRIOR: "set by the prior", "": ""}
            columns["Note"] = [words[role] for role in result.roles.values()]
        columns[CODE_NAME] = [name.replace("--", ".") for name in chain.names]
        rows = [list(row) for row in zip(*columns.values(), strict=True)]
        rows += [
            [with_unit(key), "derived", with_error(*moments)]
            + [""] * (len(columns) - 4)
            + [key.replace("--", "/")]
            for key, moments in result.derived.items()
        ]
        tables.append(Table(name + _suffix(results, index), caption, list(columns), rows))
    return tables


def _beside_the_paper(result: Result) -> list[tuple[str, Any, Any]]:
    """Return each quantity that a reproduced paper gives, with our mean and error and with its."""
    chain, relation = result.chain, result.relation
    moments = zip(chain.mean, chain.sd, strict=True)
    ours = dict(zip(chain.names, moments, strict=True)) | result.derived
    rows: list[tuple[str, Any, Any]] = [
        (symbol(key), ours[key], theirs)
        for name, theirs in published_results(result.reproduces).items()
        if (key := f"{COSMOLOGY_SECTION}--{name}") in ours
    ]
    for paper in all_relations(result.assumed) if relation else ():
        if relation and paper.source == result.reproduces:
            amplitude, *slopes = zip(paper.mean, paper.error, strict=True)
            mass = relation.at(*map(np.array, paper.pivot))
            name = "ln M200m at richness {:g}, z = {:g}".format(*paper.pivot)
            rows.append((name, (float(mass.ln_mass), float(mass.error)), amplitude))
            rows += [
                (symbol(x), ours[x], y)
                for x, y in zip(POWER_LAW[1:], slopes, strict=True)
                if x in ours
            ]
    return rows


def reproduction_tables(results: Sequence[Result]) -> list[Table]:
    """Return the parameters of each reproduction of a published analysis, beside the paper's."""
    tables = []
    for index, result in enumerate(results):
        data = result.posterior.data
        if not (result.reproduces and result.chain.converged) or data.blind:
            continue
        rows = [[name, with_error(*x), with_error(*y)] for name, x, y in _beside_the_paper(result)]
        caption = (
            f"{result.label} beside the paper that it reproduces, with any mass moved to this "
            f"cosmology. The data of this fit: {data.origin or 'not stated'}."
        )
        header = ["Quantity", "This fit", result.reproduces]
        if rows:
            tables.append(Table("reproduction" + _suffix(results, index), caption, header, rows))
    return tables


def mass_table(results: Sequence[Result]) -> list[Table]:
    """Return the mean mass at each pivot, in each definition."""
    rows = [
        [
            each.label + unquotable_label(each),
            "{} {:g}, z = {:g}".format(each.relation.proxy.name, *each.relation.pivot),
            "{:.3f}, {:.3f}, {:.3f}".format(*each.assumed[:3]),
            *(
                with_error(*mass)
                for mass in each.relation.in_each_definition(each.cosmology).values()
            ),
        ]
        for each in results
        if each.relation
    ]
    masses = [f"ln {name}" for name in ("M200m", *CRITICAL_OVERDENSITIES)]
    header = ["Chain", "Pivot", "Ωₘ, σ₈, h", *masses]
    caption = (
        "Mean masses in M☉. M200c and M500c are for NFW halos with the concentrations of Duffy et "
        f"al. (2008), whose error of {CONCENTRATION_ERROR:.0%} is included."
    )
    if any(each.relation and each.relation.is_sz for each in results):
        caption += " A fit of an SZ relation gives its own M500c instead."
    return [Table("masses", caption, header, rows)] if rows else []


def bias_tables(results: Sequence[Result]) -> list[Table]:
    """Return the counterpart of Table 2 for each chain that gives biases."""
    tables, header = [], ["Redshift", "Bin", "Bias"]
    for index, result in enumerate(results):
        if (biases := result.biases) is None:
            continue
        data = result.posterior.data
        rows = [
            [
                interval(sample.z_range, "z"),
                richness_bin(sample, data),
                with_error(b.mean(), b.std()),
            ]
            for sample, b in zip(data.samples, biases.T, strict=True)
        ]
        free = all(f"cluster_bias--b_{each.name}" in result.chain.names for each in data.samples)
        how = "each fitted freely" if free else "as its model implies them"
        caption = f"The biases of the samples in {result.label}, {how}."
        tables.append(Table("bias" + _suffix(results, index), caption, header, rows))
    return tables


def chi2_table(results: Sequence[Result]) -> list[Table]:
    """Return each likelihood's part of chi-squared, and its posterior predictive check."""
    rows = []
    for result in (each for each in results if each.chain.converged):
        posterior, point = result.posterior, result.fit.point
        for name in posterior.likelihoods_with("chi2"):
            [chi2] = posterior.outputs(point, ("data_vector", f"{name}_chi2"))
            known = name in posterior.likelihoods_with("theory")
            size = str(len(posterior.predict(point, name))) if known else ""
            check = probability(result.predictive_p[name]) if known else ""
            survey, own = re.findall(r"^(?:survey(\d)_)?(.*)", name)[0]
            title = statistic_class(own).title if own in STATISTICS else _CALIBRATIONS.get(own, own)
            title += f", survey {survey}" * bool(survey)
            rows.append([result.label, title, size, f"{chi2:.1f}", check])
    header = ["Chain", "Likelihood", "Data points", "χ²", "Posterior predictive"]
    caption = "χ² at each best fit, and the chance that data drawn from the posterior fit worse."
    return [Table("chi2", caption, header, rows)] if rows else []


def null_table(result: Result, number: int) -> list[Table]:
    """Return a chain's null tests with their probabilities."""
    rows = [
        [t.name, f"{t.chi2:.1f}", str(t.dof), probability(t.p_value)] for t in null_tests(result)
    ]
    header = ["Test", "χ²", "Degrees of freedom", "Probability to exceed"]
    caption = f"Null tests of {result.label}. Those with Poisson errors do not enter the verdict."
    return [Table(numbered("null_tests", number), caption, header, rows)] if rows else []


def survey_items(data: DataSet) -> list[Item]:
    """Say where the data come from, and list the samples."""
    survey = data.survey
    area = f" Effective area: {survey.area / SQUARE_DEGREE:,.0f} deg²." if survey.area else ""
    rows = [
        [
            sample.name,
            interval(sample.z_range, "z"),
            richness_bin(sample, data),
            shown_count(data, sample),
            f"{sample.mean_richness:.3g}",
            f"{sample.mean_z:.3f}",
            f"{sample.mean_sigma_z:.4f}",
        ]
        for sample in data.samples
    ]
    header = ["Sample", "Redshift", "Bin", "Clusters", f"Mean {data.proxy.name}", "Mean z", "σ(z)"]
    items: list[Item] = [Finding(f"{data.origin.rstrip('.')}.{area}")] if data.origin else []
    items.append(Table("samples", "The samples.", header, rows))
    if survey.dropped:
        lost = "; ".join(f"{each.count:,} {each.reason}" for each in survey.dropped)
        items.append(Finding(f"Left out: {lost}."))
    return items


def settings_items(results: Sequence[Result]) -> list[Item]:
    """Return the versions, and the ini files behind each chain and its data vector."""
    packages = ("clustercal", "cosmosis", "camb", "numpy", "scipy", "getdist", "matplotlib")
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    items: list[Item] = [Finding(f"This page: {versions}, Python {platform.python_version()}.")]
    for result in results:
        metadata = result.file.metadata
        fixed = ", ".join(
            f"{n.partition('--')[2]} = {v:g}" for n, v in result.posterior.fixed.items()
        )
        items.append(
            Finding(
                f"{result.label}: {result.file.path.name}, sampled by {result.chain.sampler} with "
                f"clustercal {metadata.get('clustercal_version', '')} on "
                f"{metadata.get('timestamp', 'an unknown date').partition('T')[0]}, from the data "
                f"vector {metadata.get('clustercal_data')}. Fixed: {fixed or 'nothing'}."
            )
        )
        texts = {f"{part} file": result.file.ini(part) for part in ("params", "values", "priors")}
        for view in result.posterior.surveys:
            texts[f"measurement config of {Path(view.data_file).name}"] = view.data.config
        items += [
            Listing(f"{result.label}: {k}", text) for k, text in texts.items() if text.strip()
        ]
    return items


def citations(results: Sequence[Result]) -> list[Item]:
    """Return the works behind the methods and the data that these chains used."""
    works = [
        "The method: Baxter, Rozo, Jain, Rykoff & Wechsler (2016)",
        "CosmoSIS: Zuntz et al. (2015)",
        "CAMB: Lewis, Challinor & Lasenby (2000)",
    ]
    for result in (survey for each in results for survey in each.surveys):
        posterior = result.posterior
        options = {key.partition(".")[2]: text.lower() for key, text in posterior.options.items()}
        if set(CLUSTERING) & set(posterior.likelihoods):
            works += ["Halofit: Takahashi et al. (2012)", "The estimator: Landy & Szalay (1993)"]
        if "clustering_like" in posterior.modules:
            works.append("Scale-dependent bias, from Dark Emulator: Nishimichi et al. (2019)")
        if rows := posterior.fitted_rows():
            if rows.covariance_method.startswith("corrected"):
                works.append("The corrected jackknife: Mohammad & Percival (2022)")
            correction = options.get("correction", "hartlap")
            if rows.patches and correction in _CORRECTIONS:
                works.append(f"The estimated covariance: {_CORRECTIONS[correction]}")
        forward = posterior.model.relation == "richness_mass"
        if forward or has_power_law(posterior):
            works.append(_HALO_FITS.get(options.get("halo_bias", "tinker10"), "Your own halo bias"))
        if forward:
            fit = _MASS_FUNCTIONS.get(options.get("mass_function", "tinker08"), "your own")
            works.append(f"The mass function: {fit}")
        if "lensing" in posterior.likelihoods:
            works.append("The lensing masses: the source named in their table")
        if result.chain.sampler in _SAMPLERS:
            works.append(_SAMPLERS[result.chain.sampler])
        if is_catalogue(posterior.data, "redmapper sdss|dr8"):
            works.append("SDSS redMaPPer: Rykoff et al. (2014); Rozo et al. (2015)")
        if result.relation:
            published = published_relations(posterior.data, result.assumed)
            works += [f"The calibration by {each.method}: {each.source}" for each in published]
    works.append("GetDist, for the contours: Lewis (2019)")
    return [Finding(f"{work}.") for work in dict.fromkeys(works)]


def log_evidence(result: Result) -> tuple[float, float]:
    """Return ln Z and its error; NaN unless the sampler integrated over the whole prior.

    Our likelihoods leave out their constant factors, so only ratios on the same data mean anything.
    """
    chain, metadata = result.chain, result.file.metadata
    if chain.converged and chain.sampler in NESTED_SAMPLERS and "log_z" in metadata:
        error = metadata.get("log_z_error", chain.ess[0] ** -0.5)
        return float(metadata["log_z"]), float(error)
    if chain.converged and chain.sampler == "apriori":
        with np.errstate(invalid="ignore"):
            ln_like = result.file.column("post") - result.file.column("prior")
        ln_like = np.nan_to_num(ln_like, nan=-np.inf, neginf=-np.inf)
        mean = logsumexp(ln_like) - np.log(len(ln_like))
        return float(mean), float(np.exp(ln_like - mean).std() / np.sqrt(len(ln_like)))
    return np.nan, np.nan


def _files(result: Result) -> set[str]:
    return set(result.file.metadata["clustercal_data"].split("+"))


def _same_likelihoods(a: Result, b: Result) -> bool:
    """Say whether two chains fit the same rows in the same way, so that constants cancel."""
    if not same_data(a, b) or sorted(a.posterior.likelihoods) != sorted(b.posterior.likelihoods):
        return False

    def corrections(result: Result) -> list[str]:
        options = result.posterior.options
        return [v for k, v in options.items() if k.endswith(".correction") and v != "hartlap"]

    for name in a.posterior.likelihoods_with("data"):
        if not b.posterior.writes("data_vector", f"{name}_data"):
            return False
        if not np.array_equal(a.posterior.measured(name), b.posterior.measured(name)):
            return False
        rows, other = a.posterior.fitted_rows(name), b.posterior.fitted_rows(name)
        if rows and other and not np.array_equal(rows.covariance, other.covariance):
            return False
    return corrections(a) == corrections(b)


def evidence_ratios(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Return ln of the Bayes factor of each two chains that have evidences and the same data."""
    found = []
    for a, b in combinations(results, 2):
        (first, first_error), (second, second_error) = log_evidence(a), log_evidence(b)
        if np.isfinite(first - second) and _same_likelihoods(a, b):
            ratio = {"log_ratio": first - second, "sd": np.hypot(first_error, second_error)}
            found.append({"chains": [a.label, b.label]} | ratio)
    return found


def _moments(result: Result, names: list[str]) -> tuple[FloatArray, FloatArray]:
    chain = result.chain
    values = chain.samples[:, [chain.names.index(name) for name in names]]
    return chain.weights @ values, np.atleast_2d(np.cov(values.T, aweights=chain.weights))


def _fixed_apart(a: Result, b: Result) -> bool:
    """Say whether two chains hold a cosmological parameter at different values."""
    fixed, other = a.posterior.fixed, b.posterior.fixed
    return any(x != other.get(k, x) for k, x in fixed.items() if k.startswith(COSMOLOGY_SECTION))


def tensions(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Return the tension of each two chains of different data, in what both of them constrain.

    Notes
    -----
    The Gaussian difference of the means, for independent data (Raveri & Hu 2019). A parameter
    with a Gaussian prior is left out, since both chains would be drawn to it; and free biases
    and the photo-z scale, since they belong to one data vector.
    """
    found = []
    for a, b in combinations((each for each in results if each.chain.converged), 2):
        names = [
            name
            for name in a.chain.names
            if name in b.chain.names and not name.startswith(("cluster_bias", "photoz"))
            if not (
                name == BOOST and "boost_prior" in a.posterior.likelihoods + b.posterior.likelihoods
            )
            if not any(
                r.roles[name] == BY_PRIOR or r.posterior.priors[name].gaussian for r in (a, b)
            )
        ]
        if a.posterior.data.proxy != b.posterior.data.proxy or _fixed_apart(a, b):
            # An amplitude means something else at another pivot, or in another cosmology.
            names = [name for name in names if name.startswith(COSMOLOGY_SECTION)]
        if not names or (_files(a) & _files(b) and a.fitted_statistics & b.fitted_statistics):
            continue
        (first, covariance), (second, other) = _moments(a, names), _moments(b, names)
        chi2 = (first - second) @ np.linalg.solve(covariance + other, first - second)
        p = chdtrc(len(names), chi2)
        test = {"chi2": chi2, "p_value": p, "sigma": min(abs(ndtri(p / 2)), np.sqrt(chi2))}
        found.append({"chains": [a.label, b.label], "parameters": names} | test)
    return found


def comparison_items(results: Sequence[Result]) -> list[Item]:
    """Return the tables of evidences, their ratios and tensions."""
    evidences = {each.label: log_evidence(each) for each in results}
    rows = [[f"ln Z of {k}", with_error(*z)] for k, z in evidences.items() if np.isfinite(z[0])]
    rows += [
        [
            "ln of the ratio, {} over {}".format(*each["chains"]),
            f"{signed(each['log_ratio'])} ± {each['sd']:.2f}",
        ]
        for each in evidence_ratios(results)
    ]
    caption = (
        "Evidences. Each lacks its likelihoods' constant factors, so a ratio is given only for "
        "chains that fit the same rows with the same covariance. It depends on the priors' widths."
    )
    items: list[Item] = [Table("evidence", caption, ["", "Value"], rows)] * bool(rows)
    if len(rows) < len(results) > 1:
        items.append(Finding("For a chain's evidence, sample it with -p runtime.sampler=nautilus."))
    rows = [
        [
            " and ".join(each["chains"]),
            ", ".join(map(symbol, each["parameters"])),
            f"{each['sigma']:.1f}σ ({probability(each['p_value'])})",
        ]
        for each in tensions(results)
    ]
    caption = (
        "Tensions between the posteriors, taken as Gaussian and independent. Clusters or "
        "systematics that two chains share make the true tension larger."
    )
    return items + [Table("tension", caption, ["Chains", "In", "Tension"], rows)] * bool(rows)
