"""The shift from each effect in the model, and each approximation of Baxter et al. (2016)."""

from collections import ChainMap

import numpy as np

from clustercal.data.samples import slices_of
from clustercal.errors import InputError
from clustercal.report.tables import Table, signed
from clustercal.studies import Json, MeasuringSettings, Outcome, Study, shift, shift_cells

Settings = MeasuringSettings
# Each effect's results, by its name in summary.json and its words on the page.
Effects = dict[tuple[str, str], Json]

_MATTER = "clustercal.matter"
PAPER = {"limber": "T", "photoz": "F", "rsd": "F", "bin_average": "T", _MATTER: "total"}
MODELS = {
    "the paper's model": PAPER,
    "with photo-z scatter": PAPER | {"photoz": "T"},
    "with exact projection": PAPER | {"limber": "F"},
    "with that and distortions": PAPER | {"limber": "F", "rsd": "T"},
    "at the bins' centres": PAPER | {"bin_average": "F"},
    "with CDM and baryons": PAPER | {_MATTER: "cdm_baryon"},
    "with everything": PAPER | {"limber": "F", "photoz": "T", "rsd": "T", _MATTER: "cdm_baryon"},
}
_PAPER, _PHOTOZ, _EXACT, _RSD, _CENTRES, _CDM_BARYON, _ALL = MODELS
# Each effect's words, and the model without it and with it.
EFFECTS = {
    "photoz": ("photo-z scatter", _PAPER, _PHOTOZ),
    "exact_projection": ("exact projection, not Limber", _PAPER, _EXACT),
    "rsd": ("redshift-space distortions", _EXACT, _RSD),
    "bin_average": ("averaging over the angular bin", _CENTRES, _PAPER),
    "cdm_baryon": ("halos follow CDM and baryons", _PAPER, _CDM_BARYON),
    "all": ("all together", _PAPER, _ALL),
}
COVARIANCE_EFFECTS = {
    "jackknife": ("corrected jackknife, not plain", "simple", "corrected"),
    "analytic": ("analytic covariance, not jackknife", "jackknife", "analytic"),
}

# For clustering_like: each effect's words, and the options and values that leave it out.
LEFT_OUT: dict[str, tuple[str, Json, Json]] = {
    "selection": ("the boost from selection", {}, {"selection_bias.boost": 0.0}),
    "tidal": ("the tidal term", {}, {"selection_bias.tidal": 0.0}),
    "rsd": ("redshift-space distortions", {"rsd": "F"}, {}),
    "scale_dependence": (
        "the terms beyond linear order",
        {"scale_dependence": "F"},
        {"halo_bias.small_scale": 0.0},
    ),
    "mask": ("the mask term", {"mask_error": 0}, {}),
    "cdm_baryon": ("halos follow CDM and baryons", {_MATTER: "total"}, {}),
}


def _in_section(section: str, options: Json) -> Json:
    return {key if "." in key else f"{section}.{key}": value for key, value in options.items()}


def _options(study: Study, model: str) -> Json:
    return _in_section(study.base.section("matter_w"), MODELS[model])


def _w_change(study: Study, old: list[float], new: list[float]) -> Json:
    """Return the fractional change in w(theta) within each slice."""
    data = study.base.data
    rows = data.require("wtheta").select(study.base.kept_rows)
    slices = slices_of(data.samples)
    within = np.where(slices[rows.first] == slices[rows.second], slices[rows.first], -1)
    changes = {}
    for number in np.unique(within[within >= 0]):
        x = np.compress(within == number, new) / np.compress(within == number, old) - 1
        changes[f"z{number + 1}"] = {"mean": x.mean(), "min": x.min(), "max": x.max()}
    return changes


def _fit_by(study: Study, covariance: str, point: Json) -> Json:
    """Fit by a covariance that the data vector holds, or by a jackknife that is measured anew."""
    held = covariance in ("jackknife", "analytic")
    options = _options(study, _ALL) | study.weighted_by(covariance if held else "jackknife")
    if held:
        fit = study.fit(f"{covariance} covariance", options=options, predict_at=point)
    else:
        name = f"{covariance} jackknife"
        changes = {"covariance.method": "jackknife", "jackknife.method": covariance}
        fit = study.refit(name, changes, options, predict_at=point)
    del fit["w"]
    return fit


def _effect(without: Json, modelled: Json, scale: Json) -> Json:
    return shift(without, modelled, scale) | {"without": without, "with": modelled}


def _covariance_effect(study: Study, old: str, new: str, scale: Json) -> Json:
    # The data vector's own jackknife comes last, and serves if the other shows it to be current.
    stored, found = study.stored_jackknife, dict[str, Json]()
    for each in sorted((old, new), key=stored.__eq__):
        at_hand = each == stored and all(fit.get("reproduces") for fit in found.values())
        found[each] = _fit_by(study, "jackknife" if at_hand else each, scale["point"])
    before, after = found[old], found[new]
    ratio = np.divide(after.pop("w_error"), before.pop("w_error"))
    spread = dict(zip(("min", "median", "max"), np.quantile(ratio, [0, 0.5, 1]), strict=True))
    return _effect(before, after, scale) | {"error_ratio": spread}


def _change_in_w(effect: Json) -> list[str]:
    if "w_change" in effect:
        return [", ".join(f"{signed(100 * x['mean'], 1)}%" for x in effect["w_change"].values())]
    if "error_ratio" in effect:
        return [f"errors {signed(100 * effect['error_ratio']['median'] - 100, 0)}%"]
    return []


def _each_left_out(study: Study, given: Json) -> Effects:
    """Leave out each effect of clustering_like by itself, and then all of them."""
    section, effects = study.base.section("clustering_like"), {}
    has_mask = study.base.setup.likelihoods[study.require_pairs()].has_mask_term
    chosen = {name: x for name, x in LEFT_OUT.items() if name != "mask" or has_mask}
    _, options, values = zip(*chosen.values(), strict=True)
    chosen["all"] = "all together", dict(ChainMap(*options)), dict(ChainMap(*values))
    for name, (words, keys, held) in chosen.items():
        with study.optional(words):
            without = study.fit(f"without {words}", options=_in_section(section, keys), values=held)
            study.check_edges({f"without {words}": without})
            effects[name, words] = _effect(without, given, given)
    return effects


def _each_lifted(study: Study, given: Json) -> Effects:
    """Lift each of the paper's approximations by itself, and then all of them."""
    found, w, effects = {}, {}, {}
    for model in MODELS:
        with study.optional(model):
            options = _options(study, model)
            found[model] = study.fit(model, options=options, predict_at=given["point"])
            w[model], _ = found[model].pop("w"), found[model].pop("w_error")
    study.check_edges(found)
    for name, (words, old, new) in EFFECTS.items():
        if old in found and new in found:
            change = {"w_change": _w_change(study, w[old], w[new])}
            effects[name, words] = _effect(found[old], found[new], given) | change
    if not effects:
        raise InputError(next(iter(study.skipped.values())))
    for name, (words, old, new) in COVARIANCE_EFFECTS.items():
        with study.optional(words):
            effects[name, words] = _covariance_effect(study, old, new, given)
    return effects


def run(study: Study) -> Outcome:
    """Fit with and without each effect, and tabulate the shifts."""
    study.require_pairs()
    is_papers = "clustering_like" not in study.base.modules
    if is_papers and study.names_catalogues:
        study.measurement()  # Its refusal is then an error, and not a part to skip.
    given = study.fit("the pipeline as it is", total=True)
    effects = _each_lifted(study, given) if is_papers else _each_left_out(study, given)
    named, rows = {words: effect for (_, words), effect in effects.items()}, []
    for words, effect in named.items():
        chi2 = f"{effect['without']['chi2']:.1f} to {effect['with']['chi2']:.1f}"
        rows.append([words, *_change_in_w(effect), *shift_cells(effect, given), chi2])
    header = ["Effect", *study.labels.values(), "χ²"]
    caption = "What modelling each effect does to the best fit. σ is the total error."
    if is_papers:
        header.insert(1, "Change in w, by slice")
        caption += " The change in w(θ) is at fixed parameters, and averaged over each slice."
    plot = study.shifts_plot(named, given, "The shift from modelling each effect.")
    summary = {"baseline": given, "effects": {name: x for (name, _), x in effects.items()}}
    return summary, [Table("physics", caption, header, rows), plot]
