"""The base of a user's statistic that is the mean of some signal over each sample's clusters."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use

from clustercal.arrays import Arrays, FloatArray, hartlap_factor
from clustercal.cosmology.universe import Universe
from clustercal.data import DataSet
from clustercal.data.storage import Stacked
from clustercal.errors import InputError, log
from clustercal.halos.mass_function import Expansion
from clustercal.parameters import LN_A
from clustercal.parts import Context, Point, option
from clustercal.plugins import Checked, own_values, read_arguments
from clustercal.selection.population import HALO_INPUTS, Clusters, HaloPopulation, halo_inputs
from clustercal.statistics.base import Statistic

if TYPE_CHECKING:
    from clustercal.catalogs import Catalogue
    from clustercal.measure.blinding import Blinder
    from clustercal.measure.core import Catalogues
    from clustercal.report.page import Plot
    from clustercal.report.results import Result


_MOST_ROWS = 2000  # in a table
_REDSHIFT_NODES = 24  # A spline through so many follows H(z) and the distance to 1e-5.
_SURROGATE_ERROR = 1e-3  # Relative, in those. It is far below the error of any stack.


@dataclass(frozen=True)
class StackedOptions:
    """The options of a stacked statistic, in the section of its module."""

    table: str = option("", "A table of its values, if the data vector does not hold them")


class StackedStatistic(Statistic):
    """A statistic of your own: the mean of some signal over the clusters of each sample.

    A subclass gives a `name`, the catalogue's `columns` that hold the signal, and `of_halo`.
    [The manual](python.md#a-statistic-of-your-own) shows how to measure and fit it.

    Attributes
    ----------
    name
        In lower case. It names the likelihood, and the section of the values file.
    label
        The axis of its figure, with the unit.
    columns
        One column for each value that a cluster has, such as each bin of radius.

    Examples
    --------
    >>> class Dispersion(clustercal.StackedStatistic):
    ...     name, columns = "dispersion", ("SIGMA_V",)
    ...
    ...     def of_halo(self, m200c, e_z, h0, amplitude):
    ...         return amplitude * (h0 * e_z * m200c / 1e15) ** (1 / 3)
    """

    Options = StackedOptions
    name: ClassVar[str] = ""
    label: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", cls.name):
            raise InputError(f'{cls.__name__} needs a name in lower case, as name = "compton_y".')
        if isinstance(cls.columns, str):
            cls.columns = (cls.columns,)

    def of_halo(self, *inputs: Any) -> FloatArray:
        """Return the mean signal of halos, indexed [halo] or [halo, value].

        Its arguments are any of `mass`, `m200c` and `m500c` in Msun, `z`, `e_z`, `distance` in
        comoving Mpc and `h0`; and its own parameters.
        """
        raise NotImplementedError

    @classmethod
    def of_clusters(cls, clusters: "Catalogue") -> FloatArray:
        """Return each cluster's signal, [cluster] or [cluster, value]; by default, its `columns`.

        `clusters` has `ra` and `dec` in radians, `z`, `richness` and `columns`.
        """
        if not cls.columns:
            raise InputError(f"{cls.__name__} has nothing to measure. Give it `columns`.")
        return np.column_stack([clusters.columns[name] for name in cls.columns])

    @classmethod
    def check_size(cls, catalogues: "Catalogues") -> list[str]:
        """Refuse a blind measurement that lacks the parameters to work out the shift with."""
        of_halo = Checked(MethodType(cls.of_halo, cls), cls.name)
        for name, parameter in read_arguments(of_halo, HALO_INPUTS, cls.name)[1].items():
            if catalogues.settings.blinding.phrase and np.isnan(parameter.default):
                raise InputError(
                    f"To blind {cls.name}, each parameter of of_halo needs a likely value. Write "
                    f'{name}=clustercal.OwnParameter("{name}", default=VALUE).'
                )
        return []

    @classmethod
    def measure(cls, data: DataSet, catalogues: "Catalogues") -> DataSet:
        """Add the weighted mean in each sample, with the covariance of a jackknife over the sky."""
        from clustercal.counting.jackknife import jackknife_covariance
        from clustercal.counting.patches import nearest_patch  # Numba is slow to load.

        clusters, n_samples = catalogues.paired.clusters, len(data.samples)
        of_clusters = Checked(cls.of_clusters, f"each cluster's {cls.name}")
        signal = of_clusters.run(clusters)
        signal = of_clusters.check(signal, (len(clusters), *np.shape(signal)[1:2]), {})
        signal = signal.reshape(len(clusters), -1)
        weight = clusters["weight"][:, np.newaxis].astype(float)
        cell = nearest_patch(clusters.points, catalogues.centres), catalogues.paired.sample
        # [patch, sample, value], where the last value is the weight itself.
        sums = np.zeros((len(catalogues.centres), n_samples, signal.shape[1] + 1))
        np.add.at(sums, cell, np.c_[weight * signal, weight])

        patches, size = np.count_nonzero(sums[..., -1], axis=0), n_samples * signal.shape[1]
        if patches.min() <= size + 4:
            raise InputError(
                f"Sample {data.samples[patches.argmin()].name} has {cls.name} in {patches.min()} "
                f"jackknife patches, too few for the covariance of {size} values. Use wider "
                "[bins], fewer values or more [jackknife] patches."
            )
        total = sums.sum(axis=0)
        means, left_out = (x[..., :-1] / x[..., -1:] for x in (total, total - sums))
        sample, element = np.indices(means.shape).reshape(2, -1)
        covariance = jackknife_covariance(left_out.reshape(len(sums), -1))
        record = Stacked(
            cls.name, sample, element, means.ravel(), covariance, int(patches.min()), means.shape[1]
        )
        return replace(data, stacked=(*data.stacked, record))

    @classmethod
    def blind(cls, hidden: DataSet, blinder: "Blinder") -> DataSet:
        """Add the means of the shifted universe, for the `default` of each parameter.

        A positive signal is multiplied by the model's change, and so are its errors: that is exact
        for a power of mass, whatever its amplitude. To any other, the change is added.
        """
        from clustercal.measure.blinding import RELATION_PRIORS, Reference, reference_model

        model = reference_model(blinder.true)
        statistic = cls(model.context)
        statistic.population = model.population

        def predict(values: dict[str, Any]) -> FloatArray:
            if np.ndim(values[LN_A.key]):  # A batch, whose points go one at a time.
                points = np.transpose(list(values.values()))
                return np.array([predict(dict(zip(values, x, strict=True))) for x in points])
            return statistic.predict(point := model.point(values), model.clusters(point))

        rows = statistic.rows
        reference = Reference(predict, RELATION_PRIORS)
        before, after = blinder.predictions(reference, rows.value, np.diag(rows.covariance) ** 0.5)
        factor = after / before if min(before.min(), after.min()) > 0 else np.ones(len(before))
        value = after + factor * (rows.value - before)
        rows = replace(rows, value=value, covariance=rows.covariance * np.outer(factor, factor))
        return replace(hidden, stacked=(*hidden.stacked, rows))

    def __init__(self, context: Context, options: Any = None) -> None:
        super().__init__(context, options)
        if type(self).of_halo is StackedStatistic.of_halo:
            raise InputError(f"{type(self).__name__} has no model. Give it a method of_halo.")
        self._signal = Checked(self.of_halo, f"the mean {self.name} of each halo")
        self._inputs, self._own = read_arguments(self._signal, HALO_INPUTS, self.name)
        self.parameters = tuple(self._own.values())
        z = np.linspace(context.z_max / 100, context.z_max, _REDSHIFT_NODES)

        def background(universe: Universe) -> Arrays:
            return {"expansion": np.array(Expansion.of(universe, z)), "h0": np.array([universe.h0])}

        self._background = context.per_cosmology(
            self.name,
            background,
            lambda x: (scipy.interpolate.CubicSpline(z, x["expansion"], axis=1), x["h0"].item()),
            tolerance=_SURROGATE_ERROR,
        )

    @property
    def _halos(self) -> HaloPopulation:
        if not isinstance(self.population, HaloPopulation):
            raise InputError(
                f"{self.name} needs the clusters' masses. List mass_richness or richness_mass "
                "before it among the modules."
            )
        return self.population

    @cached_property
    def rows(self) -> Stacked:
        """The rows that are fitted: those of the samples that the relation describes."""
        stored = next((each for each in self.data.stacked if each.name == self.name), None)
        if bool(stored) == bool(self.options.table):
            raise InputError(
                f"The data vector holds {self.name}, and a table is given too. Remove `table`."
                if stored
                else f"The data vector has no {self.name}. Measure again with it in [own] "
                "statistics, or give its module a `table`."
            )
        rows = stored or read_table(Path(self.options.table), self.name, self.data)
        if (is_free := self._halos.is_free[rows.sample]).all():
            raise InputError(f"{self.name} has only samples below free_below. Lower that.")
        if is_free.any():
            log.warning("Caution: The fit of %s leaves out samples below free_below.", self.name)
        return rows.select(~is_free)

    @property
    def observed(self) -> FloatArray:
        """The values that are fitted."""
        return self.rows.value

    @property
    def covariance(self) -> FloatArray:
        """Their covariance. A jackknife's is raised, so that its inverse is unbiased."""
        patches, size = self.rows.patches, len(self.rows.value)
        return self.rows.covariance / (hartlap_factor(patches, size) if patches else 1)

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return the mean of `of_halo` over the halos of each row's sample, at one point."""
        expansion, h0 = self._background(point.cosmology)
        own, rows = own_values(self._own, point.each(self.parameters)), self.rows

        def signal(mass: FloatArray, z: FloatArray) -> FloatArray:
            given = halo_inputs(mass, z, h0, Expansion(*expansion(z)), self._inputs) | own
            found = self._signal.run(**given)
            width = (rows.width,) * (rows.width > 1 or np.ndim(found) > 1)
            return self._signal.check(found, (len(mass), *width), given).reshape(len(mass), -1).T

        among_modelled = np.cumsum(~self._halos.is_free) - 1
        return self._halos.mean(point, signal)[rows.element, among_modelled[rows.sample]]

    def figures(self, result: "Result", number: int) -> "list[Plot] | None":
        """Draw it against richness, if each sample has one value."""
        from clustercal.report.data_figures import fitted_vectors, samples_plot
        from clustercal.report.figures import literal

        if self.rows.width > 1:
            return None
        rows, label = fitted_vectors(result, self.name), literal(self.label or self.name)
        caption = f"The mean {self.name} of each sample, and the best fit."
        return samples_plot(result, f"stacked_{self.name}", rows, label, caption, self.rows.sample)


def read_table(path: Path, name: str, data: DataSet) -> Stacked:
    """Read the means that another code measured in the samples' bins, with their errors.

    Each column named ``shared...`` is one error that is common to all rows. A sample's several
    values, such as bins of radius, are rows in the order in which `of_halo` returns them.
    """
    from clustercal.catalogs.tables import NumberTable  # slow to import

    table, largest = NumberTable(path, name, _MOST_ROWS), np.finfo(float).max
    bins = np.c_[table.ranges("z", np.inf), table.ranges("richness", np.inf)]
    ours = np.array([(*each.z_range, *each.richness_range) for each in data.samples])
    matches = np.isclose(bins[:, np.newaxis], ours).all(axis=2)
    known = "; ".join("z {:g} to {:g}, richness {:g} to {:g}".format(*each) for each in ours)
    table.refuse(matches.sum(axis=1) != 1, "the bin is not one sample's", f"They are: {known}.")
    value = table.get("value", -largest, largest, f"the sample's mean {name}")
    error = table.get("error", 1 / largest, largest, "the error that no other row shares")
    covariance = np.diag(error**2)
    for column in (each for each in table.names if each.startswith("shared")):
        shared = table.get(column, -largest, largest, "an error that all rows share")
        covariance += np.outer(shared, shared)
    table.refuse_unused("err|sys|cov", "Add it to `error`, or start its name with shared.")
    sample, place = matches.argmax(axis=1), np.cumsum(matches, axis=0)
    totals = place[-1, sample]
    table.refuse(totals < totals.max(), "a sample has fewer rows than another", "Give them alike.")
    return Stacked(name, sample, place[matches] - 1, value, covariance, width=int(totals.max()))
