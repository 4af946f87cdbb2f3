"""What a reader must know first about a chain, in words and as JSON."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clustercal.data import Correlations
from clustercal.inference.chainfile import SAME_POSTERIOR
from clustercal.report.nulls import NullTest
from clustercal.report.page import Finding
from clustercal.report.relation import POWER_LAW, Masses, is_sdss_redmapper, simet17
from clustercal.report.results import AT_EDGE, BY_PRIOR, Result
from clustercal.report.tables import probability, signed, symbol, to_precision, with_error

# The priors shift ln M by about the square of its statistical error, or up to three times that.
_WEAK = 0.4
FAILS_BELOW = 0.01
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def _at_pivot(result: Result) -> tuple[float, float, Masses] | None:
    if result.relation is None:
        return None
    richness, z = result.relation.pivot
    return richness, z, result.relation.at(np.array(richness), np.array(z))


def _mass(result: Result) -> list[Finding]:
    if (pivot := _at_pivot(result)) is None:
        return []
    richness, z, masses = pivot
    ln_mass, error = float(masses.ln_mass), float(masses.error)
    power = int(ln_mass / np.log(10))
    low, middle, high = np.exp(ln_mass + error * np.array([-1, 0, 1])) / 10.0**power
    above, below = (to_precision(each, middle - low) for each in (high - middle, middle - low))
    findings = [
        Finding(
            f"Mean M200m = {to_precision(middle, middle - low)} (+{above}, −{below}) × "
            f"10{str(power).translate(_SUPERSCRIPTS)} M☉ at richness {richness:g} and z = {z:g}: "
            f"ln M = {with_error(ln_mass, error)}.",
            "headline",
        )
    ]
    amplitude = POWER_LAW[0]
    role = "fixed" if amplitude in result.posterior.fixed else result.roles.get(amplitude)
    if role:
        findings.append(Finding(f"This mass is not a measurement: ln A is {role}.", "failure"))
    elif error > _WEAK:
        text = (
            "The data are too weak to quote this as a mass: with errors this large, the flat "
            "priors lead ln M low by up to its error. See docs/validation.md."
        )
        findings.append(Finding(text, "failure"))
    if slopes := [symbol(name) for name in POWER_LAW[1:] if result.roles.get(name) == BY_PRIOR]:
        text = f"The data do not constrain {' or '.join(slopes)}, so masses away from the pivot"
        findings.append(Finding(f"{text} rest on the prior.", "caution"))
    if is_sdss_redmapper(result.posterior.data) and np.isfinite(result.h0):
        lensing = simet17(result.h0)(np.array(richness), np.array(z))
        difference = ln_mass - float(lensing.ln_mass)
        tension = abs(difference) / np.hypot(error, float(lensing.error))
        text = (
            f"That is {np.exp(difference):.2f} times the lensing mass of Simet et al. (2017), "
            f"ln M = {with_error(float(lensing.ln_mass), float(lensing.error))}"
        )
        if any("lensing" in name for name in result.posterior.likelihoods):
            findings.append(Finding(f"{text}. This fit uses lensing of the same clusters."))
        elif tension > 2 and difference > 0:
            cause = (
                "Optical selection is thought to boost redMaPPer's clustering, which clustering "
                "alone cannot tell from mass."
            )
            findings.append(Finding(f"{text}: {tension:.1f}σ apart. {cause}", "caution"))
        else:
            findings.append(
                Finding(f"{text}: {tension:.1f}σ apart.", "caution" if tension > 2 else "fine")
            )
    return findings


def _goodness(result: Result) -> Finding:
    fit, p = result.fit, result.p_value
    if not np.isfinite(p):
        return Finding("No goodness of fit: the likelihoods leave no χ² with degrees of freedom.")
    text = f"χ² = {fit.chi2:.1f} for {fit.dof} degrees of freedom ({probability(p)})"
    counted = result.posterior.likelihoods_with("chi2")
    if others := [name for name in result.posterior.likelihoods if name not in counted]:
        text += f", without the likelihood {' or '.join(others)}"
    if p < FAILS_BELOW:
        return Finding(f"Poor fit: {text}. The model or the covariance is wrong.", "failure")
    if p > 1 - FAILS_BELOW:
        return Finding(f"Too good a fit: {text}. The errors may be too large.", "caution")
    return Finding(f"Acceptable fit: {text}.", "fine")


def covariance_findings(rows: Correlations | None) -> list[Finding]:
    """Warn of a fit that is weighted by a jackknife."""
    text = (
        "w(θ) is weighted by its own jackknife, which gives larger errors to rows that are high by "
        "chance. For sparse samples the biases and masses then come out low. The default, "
        "[wtheta_like] covariance = analytic, avoids that where the data vector has one."
    )
    return [Finding(text, "caution")] if rows and rows.patches else []


def _priors(result: Result) -> list[Finding]:
    edge, prior = (
        ", ".join(symbol(name) for name, role in result.roles.items() if role == wanted)
        for wanted in (AT_EDGE, BY_PRIOR)
    )
    rest = f" Set by their priors, not by the data: {prior}." if prior else ""
    if edge:
        return [
            Finding(f"Against a prior's edge, which cuts the posterior: {edge}.{rest}", "caution")
        ]
    return [Finding(f"No parameter is pushed against a prior's edge.{rest}", "fine")]


def _truth(result: Result) -> list[Finding]:
    chain = result.chain
    pulls = {
        name: (mean - result.truth[name]) / sd
        for name, mean, sd in zip(chain.names, chain.mean, chain.sd, strict=True)
        if name in result.truth and result.roles[name] != BY_PRIOR
    }
    if not pulls:
        return []
    listed = ", ".join(f"{symbol(name)} {signed(pull, 1)}σ" for name, pull in pulls.items())
    text = f"This is a mock. Mean less truth: {listed}."
    return [Finding(text, "caution" if max(map(abs, pulls.values())) > 3 else "fine")]


def findings(result: Result) -> list[Finding]:
    """Return the verdict on one chain, most important first."""
    chain = result.chain
    if result.is_point:
        found = [
            Finding(f"NOT CONVERGED to a posterior: {chain.problem}.", "failure"),
            Finding(f"At that point χ² = {result.fit.chi2:.1f}."),
        ]
    elif not chain.converged:
        text = (
            f"NOT CONVERGED: {chain.problem}. It gives no result yet. Let it run on, or resume it "
            "with -p runtime.resume=T and a higher cap."
        )
        found = [Finding(text, "failure")]
    else:
        sampling = f"Converged: {chain.sampler}, at least {chain.ess.min():,.0f} effective samples."
        found = [*_mass(result), Finding(sampling, "fine"), _goodness(result)]
        found += (
            covariance_findings(result.posterior.fitted_rows()) + _priors(result) + _truth(result)
        )
    if abs(result.mismatch) > SAME_POSTERIOR:
        text = (
            f"The pipeline now gives a log posterior {result.mismatch:.1f} below the chain's own. "
            "An option, a module or one of its files has changed since the run, so χ² and the "
            "model curves here are not those of the chain."
        )
        found.insert(0, Finding(text, "failure"))
    return found


def null_findings(tests: Sequence[NullTest]) -> list[Finding]:
    """Return the null tests that fail, allowing for their number."""
    decisive = [test for test in tests if test.decisive]
    return [
        Finding(
            f"A null test fails. {test.name}: χ² = {test.chi2:.1f} for {test.dof} degrees of "
            f"freedom ({probability(test.p_value)}).",
            "caution",
        )
        for test in decisive
        if test.p_value < FAILS_BELOW / len(decisive)
    ]


def chain_summary(result: Result) -> dict[str, Any]:
    """Return the entry of one chain in summary.json."""
    chain, fit, biases = result.chain, result.fit, result.biases
    summary: dict[str, Any] = {
        "chain": str(result.file.path),
        "sampler": chain.sampler,
        "converged": chain.converged,
        "problem": chain.problem,
        "chi2": fit.chi2 if result.posterior.likelihoods_with("chi2") else None,
        "dof": fit.dof,
        "p_value": result.p_value if chain.converged else None,
        "parameters": {
            name: {
                "mean": chain.mean[index],
                "sd": result.sd[index],
                "ess": chain.ess[index],
                "best": fit.point[index],
                "truth": result.truth.get(name),
                "at_prior_edge": result.roles[name] == AT_EDGE,
                "set_by_prior": result.roles[name] == BY_PRIOR,
            }
            for index, name in enumerate(chain.names)
        },
        "derived": {name: {"mean": mean, "sd": sd} for name, (mean, sd) in result.derived.items()},
        "mass_at_pivot": None,
        "bias": None,
        "cautions": [each.text for each in findings(result) if each.kind in ("caution", "failure")],
    }
    if pivot := _at_pivot(result):
        richness, z, masses = pivot
        mass = {"ln_m200m": masses.ln_mass, "sd": masses.error}
        summary["mass_at_pivot"] = {"richness": richness, "z": z} | mass
    if biases is not None:
        summary["bias"] = {
            sample.name: {"mean": column.mean(), "sd": column.std()}
            for sample, column in zip(result.posterior.data.samples, biases.T, strict=True)
        }
    return summary
