"""Every sampler, with the shipped settings, on the SDSS posterior."""

import functools
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest

from clustercal import read_chains
from tests.pipelines import COSMOSIS, command, init_wtheta

pytestmark = pytest.mark.validation


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


@pytest.fixture(scope="module")
def chain_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samplers")
    init_wtheta(folder)

    @functools.cache
    def chain_of(sampler):
        before = cpu_seconds()
        arguments = command({"runtime.sampler": sampler, "wtheta_like.covariance": "jackknife"})
        subprocess.run(arguments, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        [chain] = read_chains([folder / f"output/sdss_dr8_{sampler}.txt"])
        print(f"\n{sampler}: {cpu_seconds() - before:.0f} CPU s, ESS {chain.ess.min():.0f}")
        return chain

    return chain_of


@pytest.mark.parametrize(
    "sampler", ["metropolis", "nautilus", "zeus", "dynesty", "multinest", "polychord"]
)
def test_samplers_agree_with_emcee(chain_of, sampler):
    emcee, other = chain_of("emcee"), chain_of(sampler)
    shift = np.abs(other.mean - emcee.mean) / emcee.sd
    width = np.abs(other.sd / emcee.sd - 1)
    print(f"worst of ten parameters: mean {shift.max():.2f} sigma, width {width.max():.1%}")
    assert emcee.converged
    assert other.converged, other.problem
    assert shift.max() < 0.15
    assert width.max() < 0.1


def test_cosmosis_postprocess_finds_the_same_means(chain_of, tmp_path):
    chain = chain_of("emcee")
    tool = Path(COSMOSIS).with_name("cosmosis-postprocess")
    burn = chain.file.metadata["burn_in_rows"]
    arguments = [tool, chain.file.path, "--burn", burn, "--no-plots", "-o", tmp_path]
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
    means = np.loadtxt(tmp_path / "means.txt", usecols=1)
    np.testing.assert_allclose(means[: len(chain.names)], chain.mean, rtol=1e-4)
