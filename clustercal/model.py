"""The model: any statistic of a data set, and the mass at any richness and redshift."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import DEFAULT_K_MAX, Cosmology
from clustercal.data import DataSet
from clustercal.errors import InputError, choose, suggest
from clustercal.parameters import (
    BOOST,
    COSMOLOGY_SECTION,
    GALAXY_PHOTOZ_SCALE,
    OPTICAL_TERMS,
    PARAMETERS,
    PHOTOZ_SCALE,
    SELECTION_BOOST,
)
from clustercal.parts import Context, Part, Point, Ranges
from clustercal.plugins import with_full_paths
from clustercal.selection.mass_richness import BiasRichness, MassRichnessPopulation
from clustercal.selection.population import Clusters, FreeBias, HaloPopulation, MassesAt, Population
from clustercal.selection.richness_mass import RichnessMass
from clustercal.statistics.base import statistic_class
from clustercal.statistics.galaxies import galaxy_parameters
from clustercal.statistics.projection import redshift_range, wavenumber_needed
from clustercal.statistics.wtheta.prediction import clustering_tolerance

POPULATIONS: dict[str, type[Population]] = {
    "mass_richness": MassRichnessPopulation,
    "richness_mass": RichnessMass,
    "bias_richness": BiasRichness,
    "free_bias": FreeBias,
}
Values = Mapping[str, ArrayLike] | Point


def _refuse_optical_terms(ranges: Ranges) -> None:
    for each in OPTICAL_TERMS:
        if any(ranges.get(each.key, ())):
            raise InputError(
                f"[{each.section}] {each.name} describes optical selection, and these clusters "
                "have selection = gas. `clustercal init DIR --data FILE` writes pipelines that "
                "suit them."
            )


class Model:
    """Predicts the statistics of a data set, for one point or a batch.

    Parameters
    ----------
    data
        Its samples and bins are used, and none of its measured values.
    relation
        How clusters relate to halos: mass_richness, richness_mass, bias_richness or free_bias.
    ranges
        The least and greatest value of each varied parameter, by ``section.name``. Only the
        surrogate and the scale of the photo-z errors need theirs.
    total_matter
        Whether halos trace all matter, rather than CDM and baryons.
    surrogate
        Whether a trained surrogate stands in for CAMB, within `ranges`.
    **physics
        Any of ``halo_bias``, ``mass_function``, ``richness_model`` and ``profile``: a built-in
        model's name, ``"my.py:function"``, or [your function](python.md#your-own-physics) itself.

    Examples
    --------
    >>> model = clustercal.Model(clustercal.read_datavector("data/sdss_dr8_ngc.fits"))
    >>> model.predict({"mass_richness.ln_a": [33.4, 33.6]}, "wtheta").shape
    (2, 48)
    """

    def __init__(
        self,
        data: DataSet,
        relation: str | None = "mass_richness",
        ranges: Ranges | None = None,
        *,
        total_matter: bool = False,
        surrogate: bool = False,
        **physics: str | Callable[..., Any],
    ) -> None:
        self.data, self.relation, ranges = data, relation, dict(ranges or {})
        if BOOST.key not in ranges and (idle := [x for x in SELECTION_BOOST if x.key in ranges]):
            raise InputError(
                f"[selection_bias] {idle[0].name} does nothing without boost. Add that too."
            )
        if not data.proxy.is_optical:
            _refuse_optical_terms(ranges)
        widest = max(
            1.0, *ranges.get(PHOTOZ_SCALE.key, (1.0,)), *ranges.get(GALAXY_PHOTOZ_SCALE.key, ())
        )
        z_max = redshift_range([each.window for each in data.tracers], widest)[1] + 0.02
        k_max = wavenumber_needed(data.samples, data.wtheta) if data.wtheta else DEFAULT_K_MAX
        tolerance = clustering_tolerance(data)
        self.context = Context(data, ranges, z_max, k_max, total_matter, surrogate, tolerance)
        self.parts: dict[str, Any] = {}
        self._settings: dict[str, tuple[Any, ...]] = {}
        profile = physics.pop("profile", None)
        if physics:
            kind = choose(POPULATIONS, str(relation), "relation").Options
            known = set(vars(kind())) & {"halo_bias", "mass_function", "richness_model"}
            for name in physics.keys() - known:
                raise InputError(f"The relation {relation} has no {name}. {suggest(name, known)}")
            self.use(str(relation), kind(**physics))
        if profile:
            self.use("profiles", statistic_class("profiles").Options(profile=profile))

    def use(self, name: str, *settings: Any) -> Any:
        """Set up a population or a statistic with its options, and return it."""
        # `with_data` may set the part up again, from another working folder.
        self._settings[name] = tuple(map(with_full_paths, settings))
        kind: Callable[..., Part] = POPULATIONS.get(name) or statistic_class(name)
        self.parts[name] = kind(self.context, *settings)
        if name in POPULATIONS:
            self.relation = name
        return self.parts[name]

    def chosen_options(self, name: str) -> dict[str, Any]:
        """Return those of a part's options that were set to other than their defaults."""
        options = next(iter(self._settings.get(name, ())), None)
        given = vars(options) if options else {}
        return {key: value for key, value in given.items() if value != getattr(type(options), key)}

    def part(self, name: str) -> Any:
        """Return a population or a statistic, with its default options unless `use` gave others."""
        return self.parts.get(name) or self.use(name, *self._settings.get(name, ()))

    def with_data(self, data: DataSet, at: Point | None = None) -> "Model":
        """Return the same physics for other samples or bins, with CAMB in place of a surrogate.

        It is quicker to set up for the photo-z errors `at` one point alone.
        """
        context = self.context
        model = Model(data, self.relation, context.ranges, total_matter=context.total_matter)
        if at and at.has(PHOTOZ_SCALE):
            held = {PHOTOZ_SCALE.key: (scale := float(at.get(PHOTOZ_SCALE)), scale)}
            model.context = replace(model.context, ranges={**context.ranges, **held})
        model._settings = dict(self._settings)
        return model

    @property
    def population(self) -> Population | None:
        """The model of the clusters, or None where someone else's module gives their bias."""
        return self.part(self.relation) if self.relation else None

    @property
    def has_masses(self) -> bool:
        """Whether the model relates clusters to halo masses."""
        return isinstance(self.population, HaloPopulation)

    def point(self, values: Values) -> Point:
        """Check parameters given by ``section.name``. Any but the cosmology may be 1-D arrays."""
        if isinstance(values, Point):
            return values
        parts = filter(None, (self.population, *self.parts.values()))
        own = [*(each for part in parts for each in part.parameters), *galaxy_parameters(self.data)]
        known = {*PARAMETERS, *(each.key for each in own)}
        point: dict[str, Any] = {}
        cosmology: dict[str, float] = {}
        for key, value in values.items():
            if key not in known:
                raise InputError(f"{key} is not a parameter. {suggest(key, known)}")
            array, (section, name) = np.asarray(value, dtype=float), key.split(".")
            if section != COSMOLOGY_SECTION:
                point[key] = array[:, np.newaxis] if array.ndim else float(array)
            elif array.ndim:
                raise InputError(f"{key} takes one value. Evaluate each cosmology in turn.")
            else:
                cosmology[name] = float(array)
        return Point(point, Cosmology.of(cosmology))

    def clusters(self, values: Values) -> Clusters:
        """Return each sample's bias and, for a forward model, its density and mean mass."""
        if self.population is None:
            raise InputError("This model has no relation of its own. Give it one.")
        return self.population.clusters(self.point(values))

    def predict(self, values: Values, statistic: str = "wtheta") -> FloatArray:
        """Return every row of a statistic, on the last axis and in the data's order.

        Parameters
        ----------
        values
            By ``section.name``; those left out take their defaults. 1-D arrays add a first axis.
        statistic
            line_of_sight, wtheta, counts, cells, lensing (log10 of M200m h / Msun) or profiles
            (Msun / pc^2). Counts and lensing need the relation richness_mass.
        """
        statistic_class(statistic)
        point = self.point(values)
        return self.part(statistic).predict(point, self.clusters(point))

    def masses(self, values: Values, richness: ArrayLike, z: ArrayLike) -> MassesAt:
        """Return ln <M200m / Msun> and the scatter of ln M, each indexed [..., z, richness]."""
        if not isinstance(self.population, HaloPopulation):
            raise InputError("This model has no masses. Use mass_richness or richness_mass.")
        grid = (np.atleast_1d(np.asarray(each, dtype=float)) for each in (richness, z))
        return self.population.masses(self.point(values), *grid)
