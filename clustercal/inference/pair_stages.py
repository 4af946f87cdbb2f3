"""The stages of the statistics of pairs, whose modules are not one for each statistic."""

from dataclasses import dataclass, fields
from typing import Literal

from clustercal.arrays import FloatArray
from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.inference.block import Block, read_vector
from clustercal.inference.stages import LikelihoodStage, Setup, Stage
from clustercal.judgements import BOOST_PRIOR
from clustercal.parameters import CENTRE_VELOCITY, GALAXIES, INFALL, PHOTOZ_SCALE, Parameter
from clustercal.parts import Point, option
from clustercal.statistics.likelihood import Likelihood, Noise, Term
from clustercal.statistics.pair_sum import BEYOND_LINEAR
from clustercal.statistics.projection import Physics
from clustercal.statistics.wtheta.prediction import (
    AngularCuts,
    AngularLikelihood,
    log,
    with_angle_ranges,
)
from clustercal.statistics.xi_rp_pi.prediction import LineOfSightLikelihood, LineOfSightOptions


@dataclass(frozen=True)
class ClusteringOptions(AngularCuts, LineOfSightOptions):
    """The section [clustering_like]."""

    statistic: Literal["auto", "line_of_sight", "wtheta"] = option(
        "auto", "line_of_sight or wtheta; auto takes the first where the data vector has it"
    )
    boost_prior: tuple[float, float] = option(
        BOOST_PRIOR, "With w(theta) alone: the mean and width of a Gaussian prior on the boost"
    )


class ClusteringStage(LikelihoodStage):
    """Fits xi(R, pi) or, where the data lack it, w(theta)."""

    Options = ClusteringOptions
    parameters = (*LineOfSightLikelihood.all_parameters(), *GALAXIES)

    @classmethod
    def options_for(cls, data: DataSet) -> type:
        """Add ``angle_range_I_J`` for each pair of samples."""
        return with_angle_ranges(cls.Options, data.galaxy_wtheta or data.wtheta)

    def start_likelihood(self) -> Likelihood:
        """Choose the statistic, and refuse the cuts of the other."""
        name, galaxies = self.options.statistic, self.data.galaxies
        if name == "line_of_sight" or (name == "auto" and self.data.line_of_sight):
            angles = [each for each in vars(self.options) if each.startswith("angle_range")]
            angles += [each.name for each in fields(AngularCuts)]
            self._refuse(angles, "w(theta)", "xi(R, pi)", "set statistic = wtheta")
            return self.fit("line_of_sight")
        radii = ["r_min", "r_max", "pi_max", "mask_error", *["galaxy_r_min"] * (not galaxies)]
        self._refuse(radii, "xi(R, pi)", "w(theta)", "cut angles with theta_min and theta_max")
        return self.fit("galaxy_wtheta" if galaxies else "wtheta")

    def _refuse(self, names: list[str], meant_for: str, fitted: str, cure: str) -> None:
        for name in names:
            if getattr(self.options, name) != getattr(type(self.options), name):
                raise InputError(
                    f"[clustering_like] {name} is for {meant_for}, and this fit has {fitted}. "
                    f"Remove it, or {cure}."
                )

    def reads(self, likelihood: Likelihood) -> tuple[Parameter, ...]:
        """Let one values file serve both, though these velocities do nothing to w(theta)."""
        return tuple(dict.fromkeys([*super().reads(likelihood), CENTRE_VELOCITY, INFALL]))


class MatterStage(Stage):
    """Writes ``matter_w/terms``: w_dd, w_dv, w_vd and w_vv for every row, end to end."""

    Options = Physics
    takes_cosmologies = True
    parameters = (PHOTOZ_SCALE,)

    def __init__(self, setup: Setup, options: Physics) -> None:
        super().__init__(setup, options)
        self.terms = self.model.use("wtheta", options).matter

    def run(self, block: Block) -> None:
        """Write the four terms."""
        block.put_double_array_1d("matter_w", "terms", self.terms(self.point(block)))


class AngularStage(LikelihoodStage):
    """Applies the biases to ``matter_w/terms``, which a user's module may have written."""

    Options = AngularCuts
    parameters = BEYOND_LINEAR
    uses_cosmology = False

    @classmethod
    def options_for(cls, data: DataSet) -> type:
        """Add ``angle_range_I_J`` for each pair of samples."""
        return AngularLikelihood.options_for(data)

    def start_likelihood(self) -> Likelihood:
        """Fit w(theta) as the `MatterStage` set it up."""
        if self.data.galaxies:
            log.warning(
                "Caution: wtheta_like leaves out the galaxies. clustering_like fits them, as "
                "pipelines/mass_richness.ini does."
            )
        return AngularLikelihood(self.model.part("wtheta"), self.options)

    def reads(self, likelihood: Likelihood) -> tuple[Parameter, ...]:
        """Leave the photo-z errors to the `MatterStage`."""
        return BEYOND_LINEAR

    def _predict(self, block: Block, point: Point) -> FloatArray:
        wtheta = self.likelihood.statistic
        terms = read_vector(block, "matter_w", "terms", 4 * len(wtheta.rows.w))
        if wtheta.is_beyond_linear(point):
            point = point._replace(cosmology=self.setup.cosmology(block))
        return wtheta.predict(point, self.needed_clusters(block), terms)

    def compare(self, block: Block, point: Point) -> Term:
        """Return the term of w(theta)."""
        return self.likelihood.gaussian.term(self.likelihood.fitted(self._predict(block, point)))

    def simulate(self, block: Block, data: DataSet, rng: Noise) -> DataSet:
        """Return `data` with the w(theta) of a finished block, plus any noise."""
        return self.likelihood.with_rows(data, self._predict(block, self.point(block)), rng)
