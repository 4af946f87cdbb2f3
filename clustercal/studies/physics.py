"""The shift from each effect in the model, and each approximation of Baxter et al. (2016)."""

from collections import ChainMap

import numpy as np

from clustercal.data.samples import slices_of
from clustercal.errors import InputError
from clustercal.report.page import Item
from clustercal.report.tables import Table, signed
from clustercal.studies import Json, MeasuringSettings, Outcome, Study, fits

Settings = MeasuringSettings

PAPER = {"limber": "T", "photoz": "F", "rsd": "F", "bin_average": "T", "matter": "total"}
MODELS = {
    "the paper's model": PAPER,
    "with photo-z scatter": PAPER | {"photoz": "T"},
    "with exact projection": PAPER | {"limber": "F"},
    "with that and distortions": PAPER | {"limber": "F", "rsd": "T"},
    "at the bins' centres": PAPER | {"bin_average": "F"},
    "with CDM and baryons": PAPER | {"matter": "cdm_baryon"},
    "with everything": PAPER | {"limber": "F", "photoz": "T", "rsd": "T", "matter": "cdm_baryon"},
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
    "cdm_baryon": ("halos follow CDM and baryons", {"clustercal.matter": "total"}, {}),
}


def _options(study: Study, model: str) -> Json:
    section = study.base.section("matter_w")
    return {
        f"{'clustercal' if k == 'matter' else section}.{k}": v for k, v in MODELS[model].items()
    }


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
        fit = fits.fit_part(study, f"{covariance} covariance", options=options, predict_at=point)
    else:
        name = f"{covariance} jackknife"
        changes = {"covariance.method": "jackknife", "jackknife.method": covariance}
        fit = fits.measured_part(study, name, changes, options, predict_at=point)
    del fit["w"]
    return fit


def _covariance_effect(study: Study, old: str, new: str, scale: Json) -> Json:
    # The data vector's own jackknife comes last, and serves if the other shows it to be current.
    stored, found = fits.stored_jackknife(study), dict[str, Json]()
    for each in sorted((old, new), key=stored.__eq__):
        at_hand = each == stored and all(fit.get("reproduces") for fit in found.values())
        found[each] = _fit_by(study, "jackknife" if at_hand else each, scale["point"])
    before, after = found[old], found[new]
    ratio = np.divide(after.pop("w_error"), before.pop("w_error"))
    spread = dict(zip(("min", "median", "max"), np.quantile(ratio, [0, 0.5, 1]), strict=True))
    change = fits.shift(before, after, scale)
    return change | {"error_ratio": spread, "without": before, "with": after}


def _row(words: str, effect: Json, scale: Json) -> list[str]:
    if "w_change" in effect:
        change = ", ".join(f"{signed(100 * x['mean'], 1)}%" for x in effect["w_change"].values())
    else:
        change = f"errors {signed(100 * effect['error_ratio']['median'] - 100, 0)}%"
    return [words, change, *_fit_cells(effect, scale)]


def _fit_cells(effect: Json, scale: Json) -> list[str]:
    chi2 = f"{effect['without']['chi2']:.1f} to {effect['with']['chi2']:.1f}"
    return [*fits.shift_cells(effect, scale), chi2]


def _each_left_out(study: Study) -> Outcome:
    """Leave out each effect of clustering_like by itself, and then all of them."""
    section, effects = study.base.section("clustering_like"), {}
    given = fits.fit_part(study, "the pipeline as it is", total=True)
    chosen = {
        k: x for k, x in LEFT_OUT.items() if k != "mask" or study.statistic == "line_of_sight"
    }
    _, options, values = zip(*chosen.values(), strict=True)
    chosen["all"] = "all together", dict(ChainMap(*options)), dict(ChainMap(*values))
    for name, (words, keys, held) in chosen.items():
        with study.optional(words):
            keys = {k if "." in k else f"{section}.{k}": x for k, x in keys.items()}
            without = fits.fit_part(study, f"without {words}", options=keys, values=held)
            effects[name] = fits.shift(without, given, given) | {"without": without, "with": given}
    named = {chosen[name][0]: effect for name, effect in effects.items()}
    rows = [[words, *_fit_cells(effect, given)] for words, effect in named.items()]
    caption = "What modelling each effect does to the best fit. σ is the total error."
    items: list[Item] = [
        *fits.edge_findings({f"without {k}": each["without"] for k, each in named.items()}),
        Table("physics", caption, ["Effect", *fits.labels(study.base).values(), "χ²"], rows),
        fits.shifts_plot(study, named, given, "The shift from modelling each effect."),
    ]
    return {"baseline": given, "effects": effects}, items


def run(study: Study) -> Outcome:
    """Lift each approximation by itself, and then all of them."""
    if study.statistic and "clustering_like" in study.base.modules:
        return _each_left_out(study)
    if fits.is_asked_for(study):
        fits.measurement(study)
    given = fits.fit_part(study, "the pipeline as it is", total=True)
    found, w = {}, {}
    for model in MODELS:
        with study.optional(model):
            options = _options(study, model)
            found[model] = fits.fit_part(study, model, options=options, predict_at=given["point"])
            w[model], _ = found[model].pop("w"), found[model].pop("w_error")
    effects: Json = {}
    words: dict[str, str] = {}
    for name, (words[name], old, new) in EFFECTS.items():
        if old in found and new in found:
            effects[name] = fits.shift(found[old], found[new], given) | {
                "w_change": _w_change(study, w[old], w[new]),
                "without": found[old],
                "with": found[new],
            }
    if not effects:
        raise InputError(next(iter(study.skipped.values())))
    for name, (words[name], old, new) in COVARIANCE_EFFECTS.items():
        with study.optional(words[name]):
            effects[name] = _covariance_effect(study, old, new, given)
    caption = (
        "What each effect does to the predicted w(θ), at fixed parameters and averaged over each "
        "slice, and to the best fit. σ is the total error."
    )
    header = ["Effect", "Change in w, by slice", *fits.labels(study.base).values(), "χ²"]
    named = {words[name]: effect for name, effect in effects.items()}
    items: list[Item] = [
        *fits.edge_findings(found),
        Table("physics", caption, header, [_row(*each, given) for each in named.items()]),
        fits.shifts_plot(study, named, given, "The shift from modelling each effect."),
    ]
    return {"baseline": given, "effects": effects}, items
