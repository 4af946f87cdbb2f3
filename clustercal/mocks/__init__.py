"""Mock catalogues with a known truth: `clustercal mock`."""

from clustercal.mocks.command import measure_mock, run
from clustercal.mocks.expected import expected_samples, expected_wtheta, integral_constraint
from clustercal.mocks.halos import clusters_from_halos
from clustercal.mocks.lightcone import MockPlan, draw_clusters, draw_galaxies, plan_mock
from clustercal.mocks.settings import MockSettings, read_mock_settings

__all__ = [
    "MockPlan",
    "MockSettings",
    "clusters_from_halos",
    "draw_clusters",
    "draw_galaxies",
    "expected_samples",
    "expected_wtheta",
    "integral_constraint",
    "measure_mock",
    "plan_mock",
    "read_mock_settings",
    "run",
]
