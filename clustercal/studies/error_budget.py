"""Where the error comes from: Baxter et al. (2016), sections 7.1 to 7.4."""

from dataclasses import dataclass

import numpy as np
from nautilus import Sampler

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.inference.ensemble import SECONDS_BETWEEN_REPORTS
from clustercal.inference.fitting import guide_fitter, sample
from clustercal.inference.posterior import Posterior
from clustercal.report.figures import add_key, colour, literal, panels
from clustercal.report.page import Finding, Item, Plot
from clustercal.report.relation import has_power_law
from clustercal.report.results import BOOST
from clustercal.report.tables import Table, signed, to_precision
from clustercal.studies import Json, Outcome, Study, shift, shift_cells

# The sections of nuisance parameters that always have a row.
GROUPS = ("halo_bias", "assembly_bias", "projection")
_NOT_COMPACT = (
    "The posterior is too far from one compact peak to measure its variance precisely. "
    "Fix, or narrow the priors of, the parameters that the data leave open."
)
# The values that switch off each effect.
WITHOUT = {
    "assembly_bias": {"assembly_bias.c1": 0.0, "assembly_bias.mean_delta": 0.0},
    "projection": {"projection.f": 0.0},
    "selection_bias": {"selection_bias.boost": 0.0, "selection_bias.tidal": 0.0},
}


@dataclass(frozen=True)
class Settings:
    """The noise in a share is at most about 2 / sqrt(`effective_samples`)."""

    effective_samples: int = 10_000
    seed: int = 1

    def __post_init__(self) -> None:
        if not 100 <= self.effective_samples <= 200_000 or not 0 <= self.seed < 2**31:
            raise InputError(
                "study.effective_samples must be from 100 to 200000, and study.seed from 0 to 2e9."
            )


def posterior_moments(
    posterior: Posterior, effective_samples: int, seed: int
) -> tuple[FloatArray, FloatArray, float]:
    """Return each parameter's mean and variance, and the effective samples behind them.

    With few parameters, nautilus (Lange 2023) needs about four points for each. With many it needs
    far more, and our guided chain still needs only a few.
    """
    if guide_fitter(posterior):
        chain = sample(posterior, effective_samples, seed)
        if not chain.converged:
            raise InputError(_NOT_COMPACT)
        return chain.mean, chain.sd**2, float(chain.ess.min())
    size, low, width = len(posterior.names), posterior.lower, posterior.upper - posterior.lower
    sampler = Sampler(
        lambda unit: low + width * unit[:, :size],
        posterior.log_posterior,
        n_dim=max(size, 2),  # It refuses one dimension.
        n_live=100 + 25 * size,
        n_networks=0,
        n_batch=500,
        vectorized=True,
        seed=seed,
    )
    most = 100_000 + 100 * effective_samples
    until = {"n_eff": effective_samples, "n_like_max": most, "timeout": SECONDS_BETWEEN_REPORTS}
    while not sampler.run(**until, discard_exploration=True):
        if sampler.n_like >= most:
            raise InputError(_NOT_COMPACT)
        print(f"{sampler.n_like:,} points evaluated so far", flush=True)
    points, log_weights, _ = sampler.posterior()
    mean = np.average(points, 0, weights := np.exp(log_weights))
    return mean, np.average((points - mean) ** 2, 0, weights), sampler.n_eff


def _moments(study: Study, name: str, held: dict[str, float], number: int) -> Json:
    """Sample the posterior with some parameters held."""

    def compute() -> Json:
        posterior, settings = study.load(values=held), study.settings
        seed = settings.seed + number
        mean, variance, ess = posterior_moments(posterior, settings.effective_samples, seed)
        means, variances = (study.of_targets(posterior, each) for each in (mean, variance))
        return {"mean": means, "variance": variances, "ess": ess}

    return study.part(name, held, compute)


def variance_share(run: Json, less: Json | None, total: Json, name: str) -> tuple[float, float]:
    """Return the variance that one run has beyond another, over the total, and its noise.

    A variance from n effective samples has a relative error of sqrt(2 / n).
    """
    runs, whole = [run, less] if less else [run], total["variance"][name]
    share = (run["variance"][name] - (less["variance"][name] if less else 0)) / whole
    noise = sum(2 * each["variance"][name] ** 2 / each["ess"] for each in runs)
    noise = noise / whole**2 + 2 * share**2 / total["ess"]
    return share, float(np.sqrt(noise))


def _plot(labels: dict[str, str], shares: Json, noise: Json) -> Plot:
    figure, axes = panels(len(labels), 3, (2.8, 2.0), sharex=True, sharey=True)
    numbers = {}
    for (name, label), panel in zip(labels.items(), axes, strict=True):
        groups = [literal(group.replace("_", " ")) for group in shares[name]]
        widths, errors = list(shares[name].values()), list(noise[name].values())
        panel.barh(groups, widths, color=colour(0), alpha=0.6, label="share")
        panel.errorbar(widths, groups, None, errors, "none", c="black", label="noise of sampling")
        panel.set_xlabel(f"share of the variance of {literal(label)}")
        numbers[name] = {"source": list(shares[name]), "share": widths, "noise": errors}
    axes[0].invert_yaxis()
    add_key(figure)
    caption = "Each source's share of the variance, with its noise."
    return Plot("error_budget", caption, figure, numbers)


def _left_out(study: Study) -> tuple[Json, list[Item]]:
    """Return the shifts of the best fit from leaving out each effect."""
    if not has_power_law(study.base):
        return {}, []
    whole = study.fit("best fit", total=True)
    study.check_edges({"the whole model": whole})
    shifts, rows, items = {}, [], list[Item]()
    for group, values in WITHOUT.items():
        if group == "selection_bias" and BOOST not in study.base.names:
            continue
        words = group.replace("_", " ")
        without = study.fit(f"best fit without {words}", values=values)
        shifts[group] = change = shift(whole, without, whole)
        rows.append([words, *shift_cells(change, whole)])
        if "ln_a" in change["shift"]:
            change["raises_a_by"] = rise = float(np.expm1(-change["shift"]["ln_a"]))
            items.append(Finding(f"Modelling {words} changes A by {signed(100 * rise, 1)}%."))
    caption = "How the best fit moves when an effect is left out."
    return shifts, [Table("left_out", caption, ["Left out", *study.labels.values()], rows), *items]


def run(study: Study) -> Outcome:
    """Sample with all nuisance parameters free, with none, and with each group in turn."""
    labels = study.labels
    # As in the paper, the relation's own scatter stays free throughout.
    own = next(iter(study.targets.values())).partition("--")[0]
    best = study.fit("best fit", total=True)["point"]
    centres = study.nuisances | {k.replace("--", "."): x for k, x in best.items()}
    centres = {k: x for k, x in centres.items() if k.partition(".")[0] not in (own, "cluster_bias")}
    varied = dict.fromkeys(name.partition(".")[0] for name in centres)
    total = _moments(study, "everything free", {}, 0)
    statistical = _moments(study, "statistical errors alone", centres, 1) if centres else total
    pairs = {"statistical": {k: variance_share(statistical, None, total, k) for k in labels}}
    pairs |= {group: dict.fromkeys(labels, (0.0, 0.0)) for group in GROUPS}
    for number, group in enumerate(varied, 2):
        held = {name: x for name, x in centres.items() if not name.startswith(f"{group}.")}
        freed = _moments(study, f"{group.replace('_', ' ')} free", held, number)
        pairs[group] = {name: variance_share(freed, statistical, total, name) for name in labels}
    shares, noise = (
        {name: {group: pair[name][index] for group, pair in pairs.items()} for name in labels}
        for index in (0, 1)
    )
    errors = {
        kind: {name: np.sqrt(variance) for name, variance in moments["variance"].items()}
        for kind, moments in (("total", total), ("statistical", statistical))
    }
    rows = [[f"{k} error", *(to_precision(x, x) for x in sd.values())] for k, sd in errors.items()]
    for group, pair in pairs.items():
        cells = [f"{share:z.1%} ± {error:.1%}" for share, error in pair.values()]
        rows.append([f"share: {group.replace('_', ' ')}", *cells])
    caption = "The errors, and each source's share of the total variance, with its sampling noise."
    shifts, about_shifts = _left_out(study)
    summary = {
        "variance_share": shares,
        "variance_share_noise": noise,
        "mean": total["mean"],
        "total_error": errors["total"],
        "statistical_error": errors["statistical"],
        "left_out": shifts,
    }
    table = Table("error_budget", caption, ["", *labels.values()], rows)
    return summary, [table, _plot(labels, shares, noise), *about_shifts]
