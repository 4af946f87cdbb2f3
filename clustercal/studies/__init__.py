"""The analyses of Baxter et al. (2016), sections 5.3 to 8: `clustercal study`.

This file has what all studies share: a pipeline to fit and to measure again, the parts that are
kept, the shifts between fits, and the output.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from clustercal import measure
from clustercal.arrays import FloatArray
from clustercal.config import Config, parse_config, read_config
from clustercal.data import DataSet
from clustercal.errors import InputError, suggest
from clustercal.files import Outputs, write_text
from clustercal.host.pipeline import load_pipeline
from clustercal.inference.chains import MIN_EFFECTIVE_SAMPLES, Chain
from clustercal.inference.fitting import best_fit, fit_at, sample
from clustercal.inference.posterior import Posterior
from clustercal.parameters import COSMOLOGY_SECTION as COSMOLOGY
from clustercal.report.figures import GREY, add_key, colour, literal, panels
from clustercal.report.page import Finding, Item, Listing, Plot, page_outputs, plain, write_page
from clustercal.report.results import Result, fitted_pairs
from clustercal.report.tables import Table, signed, symbol, to_precision
from clustercal.report.verdict import checks, worst_first
from clustercal.version import VERSION

NAMES = ("error-budget", "cosmology", "assembly-bias", "robustness", "physics")
Json = dict[str, Any]
Outcome = tuple[Json, list[Item]]
# The sections that may hold what a pipeline sets out to measure, and the scatters among that.
_MODELS = ("mass_richness", "richness_mass", "occupation", "richness_model")
_BIASES = ("bias_richness", "cluster_bias")
_SCATTERS = ("--sigma", "--skewness", "--boost_variance", "--scatter")


@dataclass(frozen=True)
class MeasuringSettings:
    """`config` is a measurement config to use in place of the one that the data vector records."""

    config: Path | None = None


@dataclass
class Study:
    """One run. `options`, `values` and `measuring` hold the user's changes by section.key."""

    name: str
    pipeline: Path
    outputs: Outputs
    settings: Any
    options: Json
    values: Json
    measuring: Json
    notes: list[Finding] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)

    def load(
        self,
        options: Mapping[str, Any] = {},
        values: Mapping[str, Any] = {},
        data: DataSet | None = None,
    ) -> Posterior:
        """Set up the pipeline with further changes, or on other data."""
        options, values = {**self.options, **options}, {**self.values, **values}
        return load_pipeline(self.pipeline, options, values, data)

    @cached_property
    def base(self) -> Posterior:
        """The pipeline as given, but at one cosmology: the start of any parameter that varies."""
        given = self.load()
        if len(given.surveys) > 1:
            raise InputError("A study takes one survey. Name it with -p clustercal.data_file=FILE.")
        starts = zip(given.names, given.start.tolist(), strict=True)
        held = {name.replace("--", "."): x for name, x in starts if name.startswith(COSMOLOGY)}
        if not held:
            return given
        self.values |= held
        if given.model.context.use_surrogate:
            self.options["clustercal.power"] = "camb"
        listed = ", ".join(f"{name.partition('.')[2]} = {x:g}" for name, x in held.items())
        self.caution(f"Cosmology is held at its start: {listed}.")
        return self.load()

    @cached_property
    def targets(self) -> dict[str, str]:
        """The parameters that the pipeline sets out to measure: short names, and full ones."""
        sections, varied = _MODELS + _BIASES, self.base.names
        for section in sections:
            own = [x for x in varied if x.startswith(f"{section}--") and not x.endswith(_SCATTERS)]
            if own:
                return {name.partition("--")[2]: name for name in own}
        raise InputError(
            f"The pipeline varies nothing in [{'], ['.join(sections)}], so there is nothing to "
            "study. Give a parameter of one of them a range in the values file."
        )

    @property
    def labels(self) -> dict[str, str]:
        """The symbol of each target."""
        return {short: symbol(name) for short, name in self.targets.items()}

    @cached_property
    def nuisances(self) -> dict[str, float]:
        """The parameters that the data hardly constrain, each with the centre of its prior.

        They are keyed ``section.name``. One counts if its error is over half its prior's width. The
        others, such as the boost from selection or a free bias, are always fitted.
        """
        base, wanted = self.base, self.targets.values()
        loose = fit_at(base, base.start).error > base.prior_sd / 2
        return {
            name.replace("--", "."): round(prior.centre, 12)
            for (name, prior), is_loose in zip(base.priors.items(), loose, strict=True)
            if is_loose and name not in wanted and not name.startswith("cluster_bias--")
        }

    def of_targets(self, posterior: Posterior, values: FloatArray) -> dict[str, float]:
        """Pick the targets from a value for each of a posterior's parameters."""
        return {short: values[posterior.names.index(name)] for short, name in self.targets.items()}

    def require_pairs(self) -> str:
        """Return the name of the fitted statistic of pairs, which some studies need."""
        if name := fitted_pairs(self.base):
            return name
        raise InputError(
            f"The {self.name} study needs the module clustering_like or wtheta_like. Give a "
            "pipeline that runs one, such as pipelines/mass_richness.ini."
        )

    def weighted_by(self, covariance: str = "") -> Json:
        """Return the option that fits w(theta) by a kind of covariance, by default the base's.

        Left to choose, a pipeline could change kinds between two fits that are to be compared.
        """
        if not covariance and "clustering_like" in self.base.modules:
            return {}
        section, rows = self.base.section("wtheta_like"), self.base.fitted_rows()
        own = "jackknife" if rows and rows.patches else "analytic"
        kind = covariance or own
        given = self.base.options.get(f"{section}.correction", "hartlap")
        correction = "none" if kind == "analytic" else given
        return {f"{section}.covariance": kind, f"{section}.correction": correction}

    def part(self, name: str, inputs: object, compute: Callable[[], Json]) -> Json:
        """Return ``compute()``, from the folder if it was finished with the same inputs.

        `inputs` spells out, in its repr, whatever the part depends on besides the pipeline.
        """
        inputs = [VERSION, self.base.fingerprint, self.settings, name, inputs]
        key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]
        path = self.outputs.folder / "parts" / f"{self.name}-{key}.json"
        with suppress(OSError, ValueError):
            kept = json.loads(path.read_bytes())
            print(f"{name}: kept from an earlier run", flush=True)
            return kept
        print(f"{name} ...", flush=True)
        result = plain(compute())
        write_text(path, json.dumps(result))
        return result

    def estimate(
        self,
        options: Mapping[str, Any] = {},
        values: Mapping[str, Any] = {},
        data: DataSet | None = None,
        total: bool = False,
        predict_at: Mapping[str, float] | None = None,
    ) -> Json:
        """Fit the targets, with the nuisance parameters held at the centres of their priors.

        Left free, they would drift to the edges of their priors, and take the amplitude with them.
        `error` is statistical; `total` adds a `total_error` that has their priors too. `predict_at`
        adds the model's `w` at that point, and the data's `w_error`.
        """
        held = self.load(options, {**self.nuisances, **values}, data)
        fit = best_fit(held)
        point = dict(zip(fit.names, fit.point, strict=True))

        near_edge = np.minimum(fit.point - held.lower, held.upper - fit.point) < 0.01 * fit.error
        found = {
            "best": self.of_targets(held, fit.point),
            "error": self.of_targets(held, fit.error),
            "chi2": fit.chi2,
            "dof": fit.dof,
            "point": point,
            "at_prior_edge": list(compress(fit.names, near_edge)),
        }
        if total:
            whole = self.load(options, values, data) if options or values or data else self.base
            errors = fit_at(whole, whole.point(self.nuisances | point)).error
            found["total_error"] = self.of_targets(whole, errors)
        if predict_at:
            found["w"] = held.predict(held.point(predict_at))
            found["w_error"] = rows.error if (rows := held.fitted_rows()) else None
        return found

    def fit(self, name: str, **arguments: Any) -> Json:
        """Return `estimate` as a part of the study."""
        return self.part(name, arguments, lambda: self.estimate(**arguments))

    @property
    def names_catalogues(self) -> bool:
        """Whether the user has pointed to catalogues, so that their absence is an error."""
        return bool(self.settings.config or self.measuring)

    def measurement(self, changes: Mapping[str, Any] = {}) -> measure.Settings:
        """Return the settings that made the data vector, with the user's changes and then these."""
        if not {"line_of_sight", "galaxy_wtheta"} & set(self.base.likelihoods):
            changes = {"line_of_sight.edges": "none", **changes}
        if self.base.data.blind:
            raise InputError(
                "The data vector is blind, and measuring again would unblind it. Measure each "
                "variant yourself with the same [blinding] phrase, and give all their chains to "
                "one report."
            )
        # Amplitudes can be compared only at one pivot, which other cuts would move.
        proxy = self.base.data.proxy
        changes = {"bins.pivot": proxy.pivot, "bins.pivot_z": proxy.pivot_z, **changes}
        overrides = [f"{key}={value}" for key, value in {**self.measuring, **changes}.items()]
        if self.settings.config:
            config = read_config(self.settings.config, overrides)
        elif "[clusters]" in (text := self.base.data.config):
            config = parse_config(text, overrides, "The data vector's measurement config")
        else:
            raise InputError(
                "The data vector does not record a catalogue to measure again. Give a measurement "
                "config with -p study.config=FILE."
            )
        if changes.get("line_of_sight.edges") == "none":  # Such studies fit only the clusters.
            config.sections.pop("galaxies", None)
        settings = measure.read_settings(config)
        if settings.blinding.phrase:
            raise InputError(
                f"{config.name} has a [blinding] phrase, but the study's data vector is not blind. "
                "Give the config that made it."
            )
        if missing := [path for path in settings.input_files if not path.exists()]:
            raise InputError(
                f"Measuring again needs {missing[0]}, which is not there. Work in the folder where "
                "the data vector was measured, or say where its files are: "
                "-p measure.clusters.file=PATH."
            )
        if settings.cross_slices.fit or settings.cross_slices.pairs == "none":
            return settings
        return self.measurement({**changes, "cross_slices.pairs": "none"})

    @property
    def stored_jackknife(self) -> str:
        """The method of the data vector's own jackknife, or nothing if it has none."""
        rows = self.base.data.require("wtheta").with_jackknife()
        return rows.covariance_method.removesuffix(" jackknife") if rows.patches else ""

    def refit(
        self, name: str, changes: Json, options: Mapping[str, Any] = {}, **arguments: Any
    ) -> Json:
        """Measure with these changes and `estimate` from the result, as a part of the study.

        `reproduces` says that the catalogues and config still give the study's data vector, whose
        own covariances can then stand in for further measurements.
        """
        settings = self.measurement(changes)

        def compute() -> Json:
            data = measure.measure_catalogue(measure.read_inputs(settings), settings)
            fit = self.estimate({**self.weighted_by(), **options}, data=data, **arguments)
            same = not self.names_catalogues and _same_rows(self.base.data, data)
            return fit | {"clusters": sum(each.count for each in data.samples), "reproduces": same}

        return self.part(name, (identity(settings), options, arguments), compute)

    def caution(self, text: str) -> None:
        """Put a warning at the top of the page."""
        self.notes.append(Finding(text, "caution"))

    def check_edges(self, fits: Mapping[str, Json]) -> None:
        """Name the fits that a prior's edge stopped, whose shifts are therefore too small."""
        for name, fit in fits.items():
            if edges := ", ".join(map(symbol, fit["at_prior_edge"])):
                text = f"One fit ({name}) stops at the edge of the prior on {edges}."
                self.caution(f"{text} Widen that range to trust it.")

    def shifts_plot(self, changes: Mapping[str, Json], start: Json, caption: str) -> Plot:
        """Draw each shift against the statistical and total errors; `error` adds a bar to one."""
        figure, axes = panels(len(self.labels), 3, (3.0, 0.8 + 0.3 * len(changes)), sharey=True)
        rows, numbers = range(len(changes)), {}
        for (name, label), panel in zip(self.labels.items(), axes, strict=True):
            shifts = np.array([each["shift"][name] for each in changes.values()])
            bars = np.array([each.get("error", {}).get(name, np.nan) for each in changes.values()])
            total, own = start["total_error"][name], start["error"][name]
            panel.axvspan(-total, total, color="#ececec", label="total error")
            panel.axvspan(-own, own, color="#d0d0d0", label="statistical error")
            panel.axvline(0, color=GREY, linewidth=0.6)
            panel.plot(shifts, rows, "o", color=colour(0), label="shift of the best fit")
            if np.isfinite(bars).any():
                panel.hlines(rows, shifts - bars, shifts + bars, colour(0), label="±1σ by chance")
            panel.use_sticky_edges = False
            panel.set_xlabel(f"shift in {literal(label)}")
            panel.locator_params("x", nbins=5)
            numbers[name] = {"change": list(changes), "shift": shifts, "error": bars}
        axes[0].set_yticks(rows, map(literal, changes))
        axes[0].set_ylim(len(changes) - 0.4, -0.6)
        add_key(figure)
        caption += " The bands are the statistical and total errors."
        return Plot("shifts", caption, figure, numbers)

    @contextmanager
    def optional(self, name: str) -> Iterator[None]:
        """Go on without a part that these inputs do not allow, and say so in the output."""
        try:
            yield
        except InputError as error:
            self.skipped[name] = str(error)

    def _judge(self) -> Json:
        """Return what a report of the pipeline's chain would warn of."""
        base = self.base
        if base.is_slow:
            why = "a study does not sample a model that runs CAMB at every point. Report its chain"
            best = best_fit(base).point[np.newaxis]
            chain = Chain(base.names, "maxlike", best, np.ones(1), np.zeros(1), 0 * best[0], why)
        else:
            chain = sample(base, MIN_EFFECTIVE_SAMPLES, progress=False)
        found = checks(Result(self.pipeline.stem, chain, base))
        return {each.text: each.kind for each in found if each.kind in ("failure", "caution")}

    def finish(self, summary: Json, items: list[Item]) -> None:
        """Print the results, and write them."""
        skipped = [Finding(f"Not done: {k}. {why}", "caution") for k, why in self.skipped.items()]
        verdict = [Finding(*each) for each in self.part("the verdict", (), self._judge).items()]
        failures = [each.text for each in verdict if each.kind == "failure"]
        warnings = worst_first(dict.fromkeys(verdict + self.notes + skipped))
        items = [*warnings, *filter(None, items)]
        for item in items:
            if isinstance(item, Table):
                print(f"\n{item.caption}\n{item.text}")
            elif isinstance(item, Finding | Listing):
                print(f"\n{item.text}")
        data = self.base.data
        summary = summary | {
            "pipeline": str(self.pipeline),
            "data": data.origin,
            "skipped": self.skipped,
            "quotable": not failures,
            "failures": failures,
            "cautions": [each.text for each in warnings],
        }
        changes = {"": self.options, "values.": self.values, "measure.": self.measuring}
        lines = [f"{kind}{k} = {v}" for kind, keys in changes.items() for k, v in keys.items()]
        lines += [f"study.{key} = {value}" for key, value in vars(self.settings).items()]
        origin = Finding(f"{self.pipeline}. {data.origin}")
        settings = Listing("Settings", "\n".join(lines), folded=False)
        sections: dict[str, list[Item]] = {"Results": items, "Inputs": [origin, settings]}
        title = f"{self.name.replace('-', ' ').capitalize()}: {self.pipeline.stem}"
        write_page(self.outputs, title, sections, summary, self.texts, blind=data.blind)
        print(f"\nWrote {self.outputs.folder / 'index.html'} and summary.json.")


def shift(start: Json, end: Json, scale: Json) -> Json:
    """Return how far the best fit moves, also in units of the errors of the fit `scale`."""
    moved = {name: end["best"][name] - best for name, best in start["best"].items()}
    return {
        "shift": moved,
        "shift_over_sigma": {name: x / scale["total_error"][name] for name, x in moved.items()},
        "shift_over_statistical": {name: x / scale["error"][name] for name, x in moved.items()},
    }


def shift_cells(change: Json, start: Json) -> list[str]:
    """Write each target's shift, and that over its total error."""
    return [
        f"{'+' * (x >= 0)}{to_precision(x, start['error'][name])} "
        f"({signed(change['shift_over_sigma'][name])}σ)"
        for name, x in change["shift"].items()
    ]


def identity(settings: measure.Settings) -> object:
    """Return what a measurement depends on, without reading its files."""
    files = [path.stat() for path in settings.input_files]
    return settings.text, [(each.st_size, each.st_mtime_ns) for each in files]


def _same_rows(old: DataSet, new: DataSet) -> bool:
    """Say whether two measurements found the same w(theta), for the same samples."""

    def numbers(data: DataSet) -> list[Any]:
        tables = [table for each in data.samples for table in (each.nodes, each.window)]
        return [data.require("wtheta").w, *(x for table in tables for x in vars(table).values())]

    ours, theirs = numbers(old), numbers(new)
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and np.allclose(a, b, 1e-9, 1e-12)
        for a, b in zip(ours, theirs, strict=True)
    )


def _take(config: Config, prefix: str) -> Json:
    """Remove the overrides written ``prefix.section.key``, and return them without the prefix."""
    if prefix in config.sections:
        raise InputError(f"-p {prefix}.NAME lacks a section. Write {prefix}.SECTION.KEY=VALUE.")
    names = [name for name in config.sections if name.startswith(f"{prefix}.")]
    taken = {name.partition(".")[2]: config.sections.pop(name) for name in names}
    return Config(config.name, taken).settings


def open_study(name: str, pipeline: Path, folder: Path, given: Sequence[str], kind: type) -> Study:
    """Sort the overrides that are `given`, and check them and the folder before any long work."""
    outputs = page_outputs(folder, f"study {name}")
    config = parse_config("", given, f"The {name} study")
    settings: Any = config.section("study", kind)
    config.sections.pop("study", None)
    values, measuring = _take(config, "values"), _take(config, "measure")
    for key in measuring:
        if key.startswith("blinding."):
            raise InputError(
                "A study records its settings, so it takes no blinding phrase. Remove it."
            )
        if not isinstance(settings, MeasuringSettings):
            raise InputError(f"The {name} study measures nothing. Remove -p measure.{key}.")
    return Study(name, pipeline, outputs, settings, config.settings, values, measuring)


def run(name: str, pipeline: str | Path, output: str | Path, overrides: Sequence[str] = ()) -> None:
    """Run a study of a pipeline, print its tables, and write them with its figure to a folder.

    It goes on after an interruption. `summary.json` gives the verdict as `quotable`, and lists what
    the inputs do not allow under `skipped`. Each study adds its own keys:

    - `error-budget`: `variance_share`, `statistical_error`, `total_error` and `left_out`. The
      shares sum to 1 only if the groups are independent. Their noise is at most 0.02.
    - `cosmology`: `slopes`, `intercept` and `largest_residual`. Two of `omega_m`, `a_s` and `h0`
      change by `study.step` (10%), at fixed `omega_b`.
    - `physics`: `effects`. With `baxter2016.ini`, these are the costs of the paper's
      approximations.
    - `robustness`: `variations`, `regions` and `tensions`. A scale cut shares rows with the whole
      fit, so its sigma is the root of the difference of their variances. For regions, read the
      `statistical` tension, since they share their systematics. A map added with `-p
      measure.condition_NAME.map=FILE` is tried as a variation.
    - `assembly-bias`: `models`. It splits the clusters into `study.bins` (3) equal bins of Delta,
      and needs 50 patches. It fits a linear trend d1 (Baxter et al. 2016, Eq. 33), a maximal
      correlation (Eqs. 34 and 35) and none. The priors that follow go to
      `assembly_bias_values.ini`.

    The last two measure again, from the config that the data vector records, or `-p
    study.config=FILE`. Change that with `-p measure.clusters.file=my.fits`; other `-p` and `-v` act
    as for `cosmosis`.

    A varied cosmology is held at its start. Best fits hold a nuisance parameter at its prior's
    median, unless the data halve that prior's width: left free, it would drift to an edge and take
    ln A with it. A fit's `error` is statistical, and its `total_error` includes those priors.
    Shifts are given over both.
    """
    if name not in NAMES:
        raise InputError(f"There is no study called {name}. {suggest(name, NAMES)}")
    module = import_module(f"clustercal.studies.{name.replace('-', '_')}")
    study = open_study(name, Path(pipeline), Path(output), overrides, module.Settings)
    study.finish(*module.run(study))
