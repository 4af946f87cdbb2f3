import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal import load_pipeline
from clustercal.host import patches
from clustercal.host.samplers import from_unit_cube
from clustercal.inference.chains import read_chain_file
from tests.pipelines import run

pytestmark = pytest.mark.usefixtures("workspace")
PIPELINE = "pipelines/selection_bias.ini"
SHORT = {
    "zeus": {"samples": 3, "nsteps": 3},
    "nautilus": {"n_live": 100, "n_networks": 0, "n_like_max": 300, "discard_exploration": "F"},
}


def test_quantiles_of_the_priors_are_those_of_cosmosis():
    pipeline = load_pipeline(PIPELINE).pipeline
    shares = np.random.default_rng(1).random((5, pipeline.nvaried))
    expected = list(map(pipeline.denormalize_vector_from_prior, shares))
    assert_allclose(from_unit_cube(pipeline, shares), expected, atol=1e-6)


@pytest.mark.parametrize("sampler", SHORT)
def test_batches_give_the_rows_that_the_datablock_does(sampler, monkeypatch, tmp_path):
    sizes, record = [], patches._Watch.record
    monkeypatch.setattr(
        patches._Watch, "record", lambda self, x: (sizes.append(len(x)), record(self, x))
    )
    options = {f"{sampler}.{key}": value for key, value in SHORT[sampler].items()}
    run(
        options | {"runtime.sampler": sampler, "output.filename": tmp_path / "a.txt"},
        None,
        PIPELINE,
    )
    assert max(sizes) > 10
    chain, pipeline = read_chain_file(tmp_path / "a.txt"), load_pipeline(PIPELINE).pipeline
    for row in chain.rows[-5:]:
        found = pipeline.run_results(row[: pipeline.nvaried])
        assert_allclose(
            row[[pipeline.nvaried, -2, -1]], [*found.extra, found.prior, found.post], 1e-8
        )
