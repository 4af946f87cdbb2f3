"""The analyses of Baxter et al. (2016), sections 5.3 to 8: `clustercal study`.

This file has what all studies share: a pipeline to vary, parts that are kept, and the output.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from clustercal.config import Config, parse_config
from clustercal.data import DataSet
from clustercal.errors import InputError, suggest
from clustercal.files import Outputs, write_text
from clustercal.host.pipeline import load_pipeline
from clustercal.inference.chains import MIN_EFFECTIVE_SAMPLES, Chain
from clustercal.inference.fitting import best_fit, sample
from clustercal.inference.posterior import Posterior
from clustercal.parameters import COSMOLOGY_SECTION as COSMOLOGY
from clustercal.report.page import Finding, Item, Listing, Section, page_outputs, plain, write_page
from clustercal.report.results import CLUSTERING, Result
from clustercal.report.tables import Table
from clustercal.report.verdict import checks, worst_first
from clustercal.version import VERSION

NAMES = ("error-budget", "cosmology", "assembly-bias", "robustness", "physics")
Json = dict[str, Any]
Outcome = tuple[Json, list[Item]]


@dataclass(frozen=True)
class MeasuringSettings:
    """`config` is a measurement config to use in place of the one that the data vector records."""

    config: Path | None = None


@dataclass
class Study:
    """One run. `options`, `values` and `measure` are the user's changes, by ``section.key``."""

    name: str
    pipeline: Path
    outputs: Outputs
    settings: Any
    options: Json
    values: Json
    measure: Json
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
        self.notes.append(Finding(f"Cosmology is held at its start: {listed}.", "caution"))
        return self.load()

    @property
    def statistic(self) -> str:
        """The statistic of pairs that the pipeline fits, which some studies cannot do without."""
        for name in CLUSTERING:
            if self.base.fitted_rows(name):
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
        items = [*worst_first(verdict + self.notes + skipped), *items]
        items = [item for index, item in enumerate(items) if item not in items[:index]]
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
            "cautions": [
                e.text for e in items if isinstance(e, Finding) and e.kind in ("failure", "caution")
            ],
        }
        changes = {"": self.options, "values.": self.values, "measure.": self.measure}
        lines = [f"{kind}{k} = {v}" for kind, keys in changes.items() for k, v in keys.items()]
        lines += [f"study.{key} = {value}" for key, value in vars(self.settings).items()]
        inputs: list[Item] = [
            Finding(f"{self.pipeline}. {data.origin}"),
            Listing("Settings", "\n".join(lines), folded=False),
        ]
        sections = [Section("Results", items), Section("Inputs", inputs)]
        title = f"{self.name.replace('-', ' ').capitalize()}: {self.pipeline.stem}"
        write_page(self.outputs, title, sections, summary, self.texts, blind=data.blind)
        print(f"\nWrote {self.outputs.folder / 'index.html'} and summary.json.")


def _take(config: Config, prefix: str) -> Json:
    """Remove the overrides written ``prefix.section.key``, and return them without the prefix."""
    if prefix in config.sections:
        raise InputError(f"-p {prefix}.NAME lacks a section. Write {prefix}.SECTION.KEY=VALUE.")
    names = [name for name in config.sections if name.startswith(f"{prefix}.")]
    taken = {name.partition(".")[2]: config.sections.pop(name) for name in names}
    return Config(config.name, taken).settings


def open_study(
    name: str, pipeline: Path, folder: Path, overrides: Sequence[str], kind: type
) -> Study:
    """Sort the overrides, and check them and the folder before any long work."""
    outputs = page_outputs(folder, f"study {name}")
    config = parse_config("", overrides, f"The {name} study")
    settings: Any = config.section("study", kind)
    config.sections.pop("study", None)
    values, measure = _take(config, "values"), _take(config, "measure")
    if any(key.startswith("blinding.") for key in measure):
        raise InputError("A study records its settings, so it takes no blinding phrase. Remove it.")
    if measure and not isinstance(settings, MeasuringSettings):
        raise InputError(
            f"The {name} study measures nothing. Remove -p measure.{next(iter(measure))}."
        )
    return Study(name, pipeline, outputs, settings, config.settings, values, measure)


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
