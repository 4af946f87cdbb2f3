"""Measure a mock without writing its files."""

from dataclasses import replace

from clustercal.arrays import SQUARE_DEGREE, FloatArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.data import DataSet
from clustercal.measure import Inputs, Settings, measure_catalogue
from clustercal.mocks.lightcone import MockPlan


def measure_mock(
    plan: MockPlan,
    clusters: Catalogue,
    settings: Settings,
    seed: int,
    centres: FloatArray | None = None,
) -> DataSet:
    """Return the data vector of clusters from `draw_clusters`.

    The mock's footprint and region replace those of `settings`, whose files are not read. Randoms
    are drawn from `seed`, [randoms] multiple for each cluster. Every condition is the mock's one.
    `centres` are jackknife patch centres, to save finding them for each of many mocks.
    """
    sky = plan.sky
    area = sky.area / SQUARE_DEGREE
    settings = replace(
        settings,
        region=replace(settings.region, **vars(sky.footprint.region), area=area),
        randoms=replace(settings.randoms, seed=seed),
        output=replace(settings.output, origin=f"Mock {seed} from clustercal; not real data"),
    )
    maps = dict.fromkeys(settings.conditions, sky.condition)
    inputs = Inputs(clusters, footprint=sky.footprint, maps=maps)
    return measure_catalogue(inputs, settings, centres=centres)
