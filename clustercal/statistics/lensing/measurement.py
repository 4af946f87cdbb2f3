"""Measure lensing profiles, or take those of another code; give them a covariance; blind them."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import get_type_hints

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs import lensing as lensing_files
from clustercal.catalogs.lensing import LensingFiles, in_bin, read_profiles
from clustercal.catalogs.loading import ClusterFile, read_clusters
from clustercal.config import Config
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology, Universe
from clustercal.counting.workers import available_workers
from clustercal.data import DataSet, Sample, Survey, make_window
from clustercal.data.dataset import with_notes
from clustercal.data.sacc_file import counts_alone, open_sacc
from clustercal.data.samples import make_nodes
from clustercal.errors import InputError
from clustercal.measure import blinding
from clustercal.measure.blinding import Blinder, Reference
from clustercal.measure.core import Catalogues, caution
from clustercal.measure.inputs import Inputs, describe_proxy
from clustercal.measure.pairing import Paired
from clustercal.measure.settings import Blinding, Output, Settings
from clustercal.model import Model
from clustercal.parameters import CONCENTRATION
from clustercal.selection.population import StackHalos
from clustercal.statistics.lensing import check_profiles
from clustercal.statistics.lensing.covariance import covariance_terms
from clustercal.statistics.lensing.prediction import ProfileOptions
from clustercal.statistics.lensing.stacking import Lensed, matched_randoms, stack_shears

# Beyond this radius in Mpc, large-scale structure rivals shape noise. A table's errors lack it if
# the analytic ones are larger there by this factor, which is more than they can be off.
_OUTER_RADIUS, _LACKING = 8.0, 1.15
_USUAL_SLOPE = -2.5  # d ln(dN / d ln richness) / d ln richness, where a single bin cannot show it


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
    """Stack the sources of [shear], or add any profiles that [lensing] names."""
    settings = catalogues.settings
    if not settings.shear.file:
        return replace(data, profiles=catalogues.inputs.profiles)
    stacks = _lensed(catalogues.paired, settings.shear.randoms)
    centres, workers = catalogues.centres, available_workers(catalogues.comm)
    profiles, cautions = stack_shears(stacks, settings.shear, settings.lensing, centres, workers)
    check_profiles(profiles, str(settings.shear.files[0]))
    return with_notes(replace(data, profiles=profiles), cautions)


def _lensed(paired: Paired, randoms_each: int) -> list[Lensed]:
    """Return a stack for each slice and bin of richness, which joins the samples of any split."""
    slices, _, richness_bins = paired.bins.places.T
    stacks: list[Lensed] = []
    for i, z_range in enumerate(pairwise(paired.bins.redshift)):
        for j, richness_range in enumerate(pairwise(paired.bins.richness)):
            if not len(own := np.flatnonzero((slices == i) & (richness_bins == j))):
                continue
            clusters = paired.clusters.select(np.isin(paired.sample, own))
            randoms = paired.randoms.select(np.isin(paired.group, paired.serving[own]))
            # Stacks may share their randoms, so each draws its own from them.
            matched = matched_randoms(clusters, randoms, randoms_each, seed=len(stacks))
            stacks.append(Lensed(z_range, richness_range, clusters, matched))
    return stacks


def _reference(data: DataSet) -> tuple[Model, Reference]:
    """Return a model that is free enough to follow the profiles, in all their rows."""
    model = blinding.reference_model(data)
    model.use("profiles", ProfileOptions(r_min=(0.0,), r_max=(np.inf,), richness_min=0.0))
    predict = partial(model.predict, statistic="profiles")
    return model, Reference(predict, blinding.RELATION_PRIORS | {CONCENTRATION: (1.0, 0.2)})


def smooth_profiles(data: DataSet) -> tuple[FloatArray, StackHalos, Universe]:
    """Return one relation's fit to all the stacks, their halos, and a universe to the sources."""
    rows, (model, reference) = data.require("profiles"), _reference(data)
    best = blinding.rough_fit(reference, rows.delta_sigma, rows.error)
    halos = model.clusters(best).stacks
    assert halos is not None
    z_max = np.ceil(max(each.source_z for each in rows.stacks))
    return reference.predict(best), halos, stored_universe(Cosmology(), z_max)


def add_covariance(data: DataSet, _: Settings | None = None) -> DataSet:
    """Give the analytic covariance to profiles that have only errors so far.

    A table keeps its own errors and gains only correlations, unless those errors are seen to lack
    the large-scale structure. No error falls.
    """
    if (rows := data.profiles) is None or (noise := rows.noise) is None:
        return data
    smooth, halos, universe = smooth_profiles(data)
    covariance = np.sum(covariance_terms(rows, noise, halos, universe), axis=0)
    covariance += np.diag(np.maximum(rows.error**2 - np.diag(covariance), 0))
    excess, outer = np.sqrt(np.diag(covariance)) / rows.error, rows.r_min >= _OUTER_RADIUS
    note = "Added: the covariance from large-scale structure and the halos' scatter"
    if rows.sources:
        rows = replace(rows, sources=replace(rows.sources, smooth=smooth))
    elif not outer.any() or np.median(excess[outer]) < _LACKING:
        covariance /= np.outer(excess, excess)
        note = "Added: analytic correlations between the rows, whose errors are the table's"
    notes = (*rows.notes, note)
    rows = replace(rows, covariance=(covariance + covariance.T) / 2, noise=None, notes=notes)
    return replace(data, profiles=rows)


def blind(hidden: DataSet, blinder: Blinder) -> DataSet:
    """Add the shift's change in the model. Withhold the jackknife, which shows the true masses."""
    if (profiles := blinder.true.profiles) is None:
        return hidden
    _, reference = _reference(blinder.true)
    before, after = blinder.predictions(reference, profiles.delta_sigma, profiles.error)
    shifted = profiles.delta_sigma + after - before
    sources = profiles.sources and replace(profiles.sources, smooth=shifted)
    profiles = replace(profiles, delta_sigma=shifted, jackknife=None, sources=sources)
    return replace(hidden, profiles=profiles)


def summary(data: DataSet) -> list[str]:
    """Count the rows, and say how their file was read."""
    if (rows := data.profiles) is None:
        return []
    return [f"{len(rows.stack)} values of DeltaSigma in {len(rows.stacks)} stacks", *rows.notes]


def stack_settings(config: Config) -> StackSettings | None:
    """Return a config's settings if it has no other sections than those that stacks need."""
    kinds = {name: kind for name, kind in get_type_hints(StackSettings).items() if name != "text"}
    if "lensing" not in config.sections or not config.sections.keys() <= kinds.keys():
        return None
    sections = {name: config.section(name, kind) for name, kind in kinds.items()}
    return StackSettings(**sections, text=config.text)


def _spread_through_bins(counts: DataSet) -> Catalogue:
    """Return points that stand for the clusters of counts, since SACC holds no catalogue.

    They fill each bin evenly in z, and by the power of richness that the counts follow.
    """
    ln_edges = np.log([each.richness_range for each in counts.samples])
    bins, number = np.unique(ln_edges, axis=0, return_inverse=True)
    total = np.bincount(number, [each.count for each in counts.samples])
    closed = np.isfinite(bins).all(axis=1) & (total > 0)
    slope = _USUAL_SLOPE
    if closed.sum() > 1:
        density = total[closed] / np.diff(bins[closed]).ravel()
        slope = np.polyfit(bins[closed].mean(axis=1), np.log(density), 1, w=total[closed] ** 0.5)[0]
    along_z, along_richness = (np.indices((8, 40)).reshape(2, -1) + 0.5) / [[8], [40]]
    z = np.concatenate([np.interp(along_z, [0, 1], each.z_range) for each in counts.samples])
    width = np.minimum(np.diff(ln_edges), np.log(10))
    richness = np.exp(ln_edges[:, :1] + width * along_richness)
    weight = richness**slope
    weight *= [[max(each.count, 1)] for each in counts.samples] / weight.sum(1, keepdims=True)
    columns = weight.ravel(), z, richness.ravel()
    return Catalogue(0 * z, 0 * z, *columns, source="The SACC file's counts")


def _whole_sacc(settings: StackSettings, path: Path) -> DataSet:
    """Return the counts and profiles of a file of DESC's, which comes with no catalogue."""
    counts = counts_alone(
        open_sacc(path), path, lensing_files.profile_points(path, settings.lensing)
    )
    clusters, samples = _spread_through_bins(counts), []
    for each in counts.samples:
        own = in_bin(clusters, each.z_range, each.richness_range)
        nodes = make_nodes(own["richness"], own["z"], each.z_range, own.weight)
        samples.append(replace(each, nodes=nodes))
    origin = settings.output.origin or f"Counts and lensing stacks of {path.name}"
    profiles = read_profiles(settings.lensing, clusters)
    below = np.cumsum(clusters["weight"])
    unweighted = clusters.select(np.searchsorted(below, np.arange(0.5, 1000) / 1000 * below[-1]))
    caution(counts.survey.notes, None)
    counts = replace(counts, samples=tuple(samples), config=settings.text, origin=origin)
    return replace(counts, profiles=profiles, proxy=describe_proxy(unweighted, settings.clusters))


def gather_stacks(settings: StackSettings) -> DataSet:
    """Return the profiles, with their stacks as the samples."""
    # A fit of the stacks alone does not use redshift errors, so a catalogue need not have them.
    settings.lensing.check_for()
    source, file = settings.clusters, settings.lensing.file
    if source.file is None and file and lensing_files.holds_sacc(file):
        return _whole_sacc(settings, file)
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
    columns, richest = Inputs(clusters).columns, float(clusters["richness"].max())
    return DataSet(
        samples=tuple(samples),
        config=settings.text,
        origin=settings.output.origin or f"Lensing stacks of {Path(clusters.source).name}",
        survey=Survey(dropped=clusters.dropped, columns=columns, richest=richest),
        profiles=profiles,
        proxy=describe_proxy(in_bin(clusters, *np.transpose([ends.min(0), ends.max(0)])), source),
    )
