import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clustercal.data import make_nodes, richness_limits


@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([1, 2, 30, 2000]),
    span=st.floats(0, 5),
    z_low=st.floats(0, 1),
    width=st.floats(0.01, 1),
    alpha=st.floats(-1.5, 1.5),
    beta=st.floats(-10, 10),
)
def test_nodes_give_the_literal_weighted_sum(seed, count, span, z_low, width, alpha, beta):
    rng = np.random.default_rng(seed)
    richness, z = 5 * np.exp(span * rng.random(count) ** 3), z_low + width * rng.random(count)
    weight, delta = rng.uniform(0.5, 2, count), rng.normal(0, 0.1, count)
    nodes = make_nodes(richness, z, (z_low, z_low + width), weight, delta)
    at_nodes, literal = (
        nodes.richness**alpha * (1 + nodes.z) ** beta,
        richness**alpha * (1 + z) ** beta,
    )
    mean = np.average(literal, weights=weight)
    assert nodes.weight.sum() == pytest.approx(1, abs=1e-12)
    assert nodes.weight @ at_nodes == pytest.approx(mean, rel=1e-4)
    assert nodes.delta @ at_nodes == pytest.approx(
        np.average(delta * literal, weights=weight), abs=3e-5 * mean
    )


def test_samples_of_a_slice_share_their_redshift_nodes():
    rng = np.random.default_rng(0)
    poor, rich = (
        make_nodes(rng.uniform(*limits, 50), rng.uniform(0.18, 0.26, 50), (0.18, 0.26))
        for limits in [(20, 28), (41, 300)]
    )
    assert set(poor.z) == set(rich.z)
    assert len(poor.z) < len(rich.z) <= 32


@pytest.mark.parametrize("richness", [[20.5, 22.0, 27.9], [41.0, 60.0, 299.0], [30.0, 30.0]])
def test_nodes_remember_the_range_of_richness(richness):
    nodes = make_nodes(np.array(richness), np.full(len(richness), 0.2), (0.18, 0.26))
    assert richness_limits(nodes) == pytest.approx((richness[0], richness[-1]))
