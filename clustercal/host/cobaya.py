"""The clusters as a likelihood of Cobaya's, with the distances and spectra of its theory code."""

from typing import Any

import numpy as np
from cobaya.likelihood import Likelihood

from clustercal.cosmology.camb import table_redshifts
from clustercal.cosmology.universe import SPEED_OF_LIGHT
from clustercal.errors import InputError
from clustercal.host import guards
from clustercal.host.pipeline import evaluator_of, prior_of, set_up
from clustercal.inference.block import Block
from clustercal.inference.evaluation import refuse_double_counting
from clustercal.parameters import COSMOLOGY_SECTION

# The variable and the kind of each spectrum, by its section of the block.
_SPECTRA = {
    "matter_power_lin": ("delta_tot", False),
    "matter_power_nl": ("delta_tot", True),
    "cdm_baryon_power_lin": ("delta_nonu", False),
}
_DERIVED = {"omega_m": "omegam", "sigma_8": "sigma8", "a_s": "As"}


def _pipeline(path: str, options: Any) -> Any:
    pipeline = set_up(path, {**(options or {}), "clustercal.power": "block"})
    if not guards.is_all_ours(pipeline):
        raise InputError(f"{path} has other people's modules. Give Cobaya their likelihoods.")
    guards.check_options(pipeline, [tuple(key.split(".")) for key in options or ()])
    refuse_double_counting(pipeline.clustercal_setups[0].likelihoods)
    return pipeline


def _nuisances(pipeline: Any) -> dict[str, Any]:
    """Return the varied parameters but the cosmology, by Cobaya's names: section__name."""
    varied = (each for each in pipeline.varied_params if each.section != COSMOLOGY_SECTION)
    return {f"{each.section}__{each.name}": each for each in varied}


class Clusters(Likelihood):
    """The ln L of a `pipeline`, with any `options` replaced, as by ``cosmosis -p``.

    Its parameters and their priors come with it, but the cosmology and its priors are Cobaya's.
    """

    pipeline: str = "pipelines/joint.ini"
    options: dict[str, Any] | None = None

    @classmethod
    def get_modified_defaults(cls, defaults: Any, input_options: Any = None) -> Any:
        """Declare the pipeline's parameters, each with its prior."""
        given, params = defaults | (input_options or {}), {}
        for name, each in _nuisances(_pipeline(given["pipeline"], given["options"])).items():
            prior = prior_of(each)
            form: dict[str, Any] = {"min": prior.low, "max": prior.high}
            if prior.gaussian:
                mean, sd = prior.gaussian
                ends = {"a": (prior.low - mean) / sd, "b": (prior.high - mean) / sd}
                form = {"dist": "truncnorm", "loc": mean, "scale": sd, **ends}
            elif type(each.prior).__name__ != "UniformPrior":
                raise InputError(f"Cobaya is given only flat and Gaussian priors. Mend {each}.")
            step = float(prior.quantiles.std() / 10)
            params[name] = {"prior": form, "ref": [float(each.start), step / 10], "proposal": step}
        return defaults | {"params": params}

    def initialize(self) -> None:
        """Read the data, and set up the model."""
        pipeline = _pipeline(self.pipeline, self.options)
        self._evaluator, self._nuisances = evaluator_of(pipeline), _nuisances(pipeline)
        contexts = [each.model.context for each in self._evaluator.setups]
        self._k_max = max(each.k_max for each in contexts)
        z_max = max(max(each.z_max, each.surrogates.z_max) for each in contexts)
        self._z, self._z_power = table_redshifts(z_max)

    def get_requirements(self) -> dict[str, Any]:
        """Ask the theory code for the expansion and the spectra."""
        pairs = [("delta_tot", "delta_tot"), ("delta_nonu", "delta_nonu")]
        grid = {"z": self._z_power, "k_max": self._k_max, "nonlinear": (False, True)}
        return {
            **dict.fromkeys(["H0", "omnuh2", "omk", *_DERIVED.values()]),
            "Hubble": {"z": self._z},
            "comoving_radial_distance": {"z": self._z},
            "Pk_grid": grid | {"vars_pairs": pairs},
        }

    def logp(self, **values: float) -> float:
        """Return ln L, with the tables put in a block as the standard library would."""
        theory, h0 = self.provider, self.provider.get_param("H0") / 100
        block = Block({k: x for k, x in self._evaluator.fixed.items() if k[0] != COSMOLOGY_SECTION})
        block.update({(x.section, x.name): float(values[k]) for k, x in self._nuisances.items()})
        stated = {ours: theory.get_param(theirs) for ours, theirs in _DERIVED.items()}
        stated |= {"h0": h0, "omega_nu": theory.get_param("omnuh2") / h0**2}
        stated |= {"omega_k": theory.get_param("omk")}
        block.update({(COSMOLOGY_SECTION, name): float(x) for name, x in stated.items()})
        hubble = theory.get_Hubble(self._z) / SPEED_OF_LIGHT
        distance = theory.get_comoving_radial_distance(self._z)
        block.put_grid("distances", "z", self._z, "h", hubble, "d_m", distance)
        for section, (variable, nonlinear) in _SPECTRA.items():
            k, z, power = theory.get_Pk_grid((variable, variable), nonlinear)
            block.put_grid(section, "z", np.array(z), "k_h", k / h0, "p_k", power * h0**3)
        for stage in self._evaluator.stages:
            stage.run(block)
        return float(sum(x for (section, _), x in block.items() if section == "likelihoods"))
