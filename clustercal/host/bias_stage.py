"""The part that all bias modules share: free biases for the samples that a model leaves out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from cosmosis import DataBlock

from clustercal.arrays import FloatArray
from clustercal.data import Sample
from clustercal.errors import InputError
from clustercal.halos.bias import HALO_BIAS_MODELS, HaloBiasModel
from clustercal.host.parameters import free_bias_parameters, read_parameters
from clustercal.host.stage import Setup, Stage
from clustercal.host.universe import is_varied

FREE_BELOW = 20.0


def free_samples(samples: Sequence[Sample], free_below: float = FREE_BELOW) -> list[Sample]:
    """Return the samples that reach below a richness, where clusters and halos match poorly."""
    return [sample for sample in samples if sample.richness_range[0] < free_below]


def halo_bias_model(setup: Setup) -> HaloBiasModel:
    """Return the b(M, z) that a module's options choose."""
    options = setup.options
    name = options.choice("halo_bias", [*HALO_BIAS_MODELS, "table"], "tinker10")
    if name == "table":
        from clustercal.inference.tables import read_halo_bias  # slow to import

        path = Path(options.text("halo_bias_file"))
        return read_halo_bias(path, options.section, is_varied(setup))
    if options.text("halo_bias_file", ""):
        raise InputError(
            f"[{options.section}] halo_bias_file does nothing with halo_bias = {name}. "
            "Set halo_bias = table, or remove the file."
        )
    return HALO_BIAS_MODELS[name]


class BiasStage(Stage):
    """Writes ``cluster_bias/bias``, one value per sample. Subclasses give `model_bias`."""

    def __init__(self, setup: Setup, all_free: bool = False) -> None:
        super().__init__(setup)
        free_below = np.inf if all_free else setup.options.number("free_below", FREE_BELOW)
        samples = self.data.samples
        self.free = free_bias_parameters(free_samples(samples, free_below))
        names = [sample.name for sample in free_samples(samples, free_below)]
        self.modelled = [sample for sample in samples if sample.name not in names]
        if not (self.modelled or all_free):
            raise InputError(
                f"Every richness bin starts below [{setup.options.section}] free_below = "
                f"{free_below:g}, so the model would describe none of them. Lower free_below."
            )
        self.is_free = is_free = np.array([sample.name in names for sample in samples])
        self._place_free, self._place_modelled = (
            np.eye(len(samples))[chosen] for chosen in (is_free, ~is_free)
        )
        self.parameters = list(self.free)

    def model_bias(self, block: DataBlock) -> FloatArray:
        """Return the bias of each of the `modelled` samples, on the last axis."""
        raise NotImplementedError

    def run(self, block: DataBlock) -> None:
        """Write the biases of all samples, free and modelled, in the data vector's order."""
        bias = self.model_bias(block) @ self._place_modelled if self.modelled else 0.0
        for value, place in zip(read_parameters(block, self.free), self._place_free, strict=True):
            bias = bias + value * place
        block.put_double_array_1d("cluster_bias", "bias", bias)
