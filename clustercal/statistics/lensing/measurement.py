"""Take lensing profiles into a data set, alone or beside other statistics, and blind them."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from clustercal.catalogs.lensing import LensingFiles, in_bin, read_profiles
from clustercal.catalogs.loading import ClusterFile, read_clusters
from clustercal.config import Config
from clustercal.data import DataSet, Sample, Survey, make_window
from clustercal.errors import InputError
from clustercal.measure.blinding import (
    RELATION_PRIORS,
    Blinder,
    Reference,
)
from clustercal.measure.core import Catalogues
from clustercal.measure.inputs import Inputs
from clustercal.measure.selection import describe_proxy
from clustercal.measure.settings import Blinding, Output
from clustercal.model import Model
from clustercal.parameters import CONCENTRATION

_SECTIONS: dict[str, type] = {
    "clusters": ClusterFile,
    "lensing": LensingFiles,
    "blinding": Blinding,
    "output": Output,
}


@dataclass(frozen=True)
class StackSettings:
    """A config with [lensing] and no [bins]."""

    clusters: ClusterFile
    lensing: LensingFiles
    blinding: Blinding
    output: Output
    text: str

    @property
    def input_files(self) -> list[Path]:
        """Every file that is named."""
        paths = (self.clusters.file, self.lensing.file, self.lensing.covariance)
        return [path for path in paths if path is not None]


def measure(data: DataSet, catalogues: Catalogues) -> DataSet:
    """Add any profiles that [lensing] names, which another code measured."""
    return replace(data, profiles=catalogues.inputs.profiles)


def blind(hidden: DataSet, blinder: Blinder) -> DataSet:
    """Add the shift's change in the model. Shape noise does not depend on it, so errors stay."""
    if (profiles := blinder.true.profiles) is None:
        return hidden
    predict = partial(Model(blinder.true).predict, statistic="profiles")
    reference = Reference(predict, RELATION_PRIORS | {CONCENTRATION: (1.0, 0.2)})
    before, after = blinder.predictions(reference, profiles.delta_sigma, profiles.error)
    shifted = replace(profiles, delta_sigma=profiles.delta_sigma + after - before)
    return replace(hidden, profiles=shifted)


def summary(data: DataSet) -> list[str]:
    """Count the rows, and say how their file was read."""
    if (rows := data.profiles) is None:
        return []
    return [f"{len(rows.stack)} values of DeltaSigma in {len(rows.stacks)} stacks", *rows.notes]


def stack_settings(config: Config) -> StackSettings | None:
    """Return a config's settings if it has no other sections than those that stacks need."""
    if "lensing" not in config.sections or not config.sections.keys() <= _SECTIONS.keys():
        return None
    return StackSettings(
        **{name: config.section(name, kind) for name, kind in _SECTIONS.items()}, text=config.text
    )


def gather_stacks(settings: StackSettings) -> DataSet:
    """Return the profiles, with their stacks as the samples."""
    # A fit of the stacks alone does not use redshift errors, so a catalogue need not have them.
    source = settings.clusters
    clusters = read_clusters(replace(source, z_err="none", sigma_z=source.sigma_z or 0.0))
    if (profiles := read_profiles(settings.lensing, clusters)) is None:
        raise InputError("[lensing] needs a folder or a file. Set one.")
    slices = sorted({stack.z_range for stack in profiles.stacks})
    samples: list[Sample] = []
    for stack in profiles.stacks:
        ranges, index = (stack.z_range, stack.richness_range), slices.index(stack.z_range)
        own, earlier = in_bin(clusters, *ranges), sum(s.slice_index == index for s in samples)
        window = make_window(np.asarray(own["z"], float), own["z_err"], stack.z_range)
        samples.append(Sample(index, earlier, *ranges, len(own), stack.nodes, window))
    ends = np.array([x for s in samples for x in zip(s.z_range, s.richness_range, strict=True)])
    return DataSet(
        samples=tuple(samples),
        config=settings.text,
        origin=settings.output.origin or f"Lensing stacks of {Path(clusters.source).name}",
        survey=Survey(
            dropped=clusters.dropped,
            columns=Inputs(clusters).columns,
            richest=float(clusters["richness"].max()),
        ),
        profiles=profiles,
        proxy=describe_proxy(in_bin(clusters, *np.transpose([ends.min(0), ends.max(0)])), source),
    )
