"""Give the galaxies their slices and randoms, and find how much sky they share with clusters."""

import re
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from clustercal.arrays import BoolArray, FloatArray
from clustercal.catalogs.loading import GalaxySurvey
from clustercal.counting.patches import patch_centres
from clustercal.counting.points import Points, random_keys, select_rows, thinned, unit_vectors
from clustercal.counting.samples import Bins, bin_index
from clustercal.data import Dropped, make_window
from clustercal.data.samples import Galaxies, occupied_range
from clustercal.errors import InputError
from clustercal.measure.inputs import Inputs
from clustercal.measure.pairing import Paired, pair_on_one_sky
from clustercal.measure.settings import Settings

FEWEST_GALAXIES = 200  # in a slice
LEAST_OVERLAP = 0.02  # of the smaller of the two skies
_RANDOMS_FOR_AREA = 40_000  # They give the overlap of two skies to about 1%.
_NEIGHBOURS = 4  # The distance to this nearest random sets the resolution of that overlap.
# The checks of a catalogue's sky are written for clusters. The patterns spare the names of files.
_WORDS = {
    r"(?<=\s)clusters(?![\w/-]|\.\w)|^clusters(?= )": "galaxies",
    r"(?<=\s)cluster(?![\w/-]|\.\w)": "galaxy",
    "to its errors": "to its shot noise",
    r"\[randoms\] file": "[galaxies] randoms",
    r"\[randoms\] z\b": "[galaxies] randoms_z",
    r"\[randoms\]": "[galaxies]",
    r"[Ss]ample z\d+_r1 \((z \S+ to \S+), richness 0 to inf\)": r"the slice of \1",
    r"z\d+_r1 \((z \S+ to \S+), richness 0 to inf\)": r"\1",
}


@dataclass(frozen=True, eq=False)
class PairedGalaxies:
    """Galaxies with their randoms, as one sample a slice.

    `centres` are the clusters' jackknife patches, and more for any sky that only galaxies cover.
    """

    paired: Paired
    samples: tuple[Galaxies, ...]
    centres: FloatArray
    dropped: tuple[Dropped, ...]
    notes: list[str]

    def points(self, index: int, multiple: int) -> tuple[Points, Points]:
        """Return the galaxies of one of the `samples`, and about so many randoms for each."""
        [galaxies], [randoms] = self.paired.points([index])
        return galaxies, _thinned(randoms, randoms.weight > 0, multiple * len(galaxies.ra))


def pair_galaxies(
    inputs: Inputs, settings: Settings, clusters: Paired, centres: FloatArray
) -> PairedGalaxies | None:
    """Select the galaxies of the clusters' slices, if there are any, and give them randoms."""
    if (survey := inputs.galaxies) is None:
        return None
    own, slices = _as_clusters(survey, inputs, settings, clusters.bins.redshift)
    edges = clusters.bins.redshift[slices.start : slices.stop + 1]
    alone = Settings(
        Bins((0, np.inf), edges, theta_max=(2,), n_theta=1, theta_min=(1,)),
        randoms=replace(
            settings.randoms, multiple=settings.galaxies.multiple, seed=settings.randoms.seed + 1
        ),
        region=settings.region,
    )
    shared = survey.randoms is None and survey.footprint is None
    try:
        own, paired, notes = pair_on_one_sky(own, alone, borrowed=shared)
    except InputError as error:
        cure = " The galaxies share the clusters' sky unless [galaxies] has randoms or a footprint."
        raise InputError(_reworded(str(error)) + cure * shared) from None

    ours, theirs = _some_randoms(clusters), _some_randoms(paired)
    area, overlap = sky_shares(ours, theirs)
    if overlap < LEAST_OVERLAP * min(area, 1):
        raise InputError(
            f"{survey.galaxies.source} and {clusters.clusters.source} share next to no sky. Check "
            "RA, Dec and their units, or remove [galaxies]."
        )
    noise, samples = np.diag(paired.shot_noise()), []
    for index, slice_index in enumerate(slices):
        members = paired.clusters.select(paired.sample == index)
        z, z_err, weight = (members[name].astype(float) for name in ("z", "z_err", "weight"))
        z_range = paired.bins.redshift[index], paired.bins.redshift[index + 1]
        z = np.clip(z, *z_range)
        window = make_window(z, z_err, occupied_range(z, z_range), weight)
        mean_z = float(np.average(z, weights=weight))
        samples.append(
            Galaxies(
                slice_index,
                len(z),
                mean_z,
                window,
                float(noise[index]),
                area,
                overlap,
                float(weight.mean()),
                bool(own.footprint and own.footprint.follows_clusters),
            )
        )
    return PairedGalaxies(
        paired,
        tuple(samples),
        _with_more_patches(centres, ours, theirs, area, settings.jackknife.seed),
        tuple(Dropped(x.count, _reworded(x.reason)) for x in paired.clusters.dropped),
        [f"For the galaxies: {_reworded(note)}" for note in notes],
    )


def _reworded(message: str) -> str:
    for pattern, words in _WORDS.items():
        message = re.sub(pattern, words, message)
    return message


def _as_clusters(
    survey: GalaxySurvey, inputs: Inputs, settings: Settings, edges: tuple[float, ...]
) -> tuple[Inputs, range]:
    """Return the galaxies as clusters of one richness, and the slices that hold enough of them."""
    galaxies, randoms, footprint = survey.galaxies, survey.randoms, survey.footprint
    galaxies = galaxies.without(galaxies["z"] <= 0, "galaxies have no redshift")
    if randoms is None and footprint is None:
        footprint = inputs.footprint
        randoms = inputs.randoms and replace(inputs.randoms, richness=None, columns={}, dropped=())
        if footprint is not None:
            outside = footprint.outside(galaxies.ra, galaxies.dec)
            galaxies = galaxies.without(outside, "galaxies lie outside the footprint")
    index = bin_index(galaxies["z"], edges)[settings.region.contains(galaxies.ra, galaxies.dec)]
    filled = np.flatnonzero(np.bincount(index + 1, minlength=1)[1:] >= FEWEST_GALAXIES)
    if not len(filled):
        raise InputError(
            f"{galaxies.source}: {len(index):,} galaxies lie on the measured sky, and no slice of "
            f"[bins] redshift, from {edges[0]:g} to {edges[-1]:g}, holds {FEWEST_GALAXIES} of "
            "them. Use galaxies that overlap the clusters, or remove [galaxies]."
        )
    galaxies = replace(galaxies, richness=np.ones(len(galaxies), dtype=np.float32))
    return Inputs(galaxies, randoms, footprint), range(int(filled[0]), int(filled[-1]) + 1)


def _some_randoms(paired: Paired) -> Points:
    points = paired.randoms.points
    return _thinned(points, (paired.group >= 0) & (points.weight > 0), _RANDOMS_FOR_AREA)


def _thinned(points: Points, used: BoolArray, wanted: int) -> Points:
    return select_rows(points, thinned(wanted, used, random_keys(points, seed=0)))


def sky_shares(ours: Points, theirs: Points) -> tuple[float, float]:
    """Return the area of their randoms, and the area common to both, each over the area of ours.

    Notes
    -----
    The share of pairs that are close goes as the common area over the product of the two areas.
    """
    trees = [KDTree(unit_vectors(each).T) for each in (ours, theirs)]
    weights = [each.weight / each.weight.sum(dtype=float) for each in (ours, theirs)]
    reach = max(np.median(x.query(x.data[::20], _NEIGHBOURS + 1)[0][:, -1]) for x in trees)

    def close(a: int, b: int) -> float:
        # The inner radius leaves out a point with itself, as where the randoms are shared.
        radii, both = [reach / 100, reach], (weights[a], weights[b])
        return float(np.diff(trees[a].count_neighbors(trees[b], radii, weights=both))[0])

    area = close(0, 0) / close(1, 1)
    return area, min(close(0, 1) / close(1, 1), area, 1.0)


def _with_more_patches(
    centres: FloatArray, ours: Points, theirs: Points, area: float, seed: int
) -> FloatArray:
    """Add patches of like size, and at most as many again, where only the galaxies lie."""
    tree = KDTree(centres)
    far = tree.query(unit_vectors(theirs).T)[0] > tree.query(unit_vectors(ours).T)[0].max()
    more = int(len(centres) * min(far.mean() * area, 1))
    if more < 2:
        return centres
    return np.vstack([centres, patch_centres(select_rows(theirs, far), more, seed)])
