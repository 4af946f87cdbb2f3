"""Corrfunc and TreeCorr on the same surveys. Each is timed on one thread, for counts alone."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import treecorr
from counting_jobs import Slice, time_ours, timed

from clustercal.arrays import FloatArray
from clustercal.counting.estimator import landy_szalay
from clustercal.counting.points import Points

Counts = dict[tuple[Points, Points], FloatArray]
GET_CORRFUNC = """Corrfunc is missing, so it is skipped. Build it from source (conda's has no AVX):
    apt-get install libgsl-dev    # or your system's GSL headers
    pip install --target DIR --no-deps --no-binary Corrfunc Corrfunc future wurlitzer
and run again with PYTHONPATH=DIR."""
CORRFUNC_SETTINGS = [
    {"ra_refine_factor": n, "dec_refine_factor": n, "max_cells_per_dim": 500} for n in (1, 2, 3, 4)
]


def compare_with_peers(data: Slice, slow: bool = False) -> dict[str, float]:
    """Print our CPU time and each peer's, with its difference from us, and return the times."""
    ours, (w, errors) = time_ours(data)
    peers: dict[str, Callable[[], Counts]] = {}
    if find_spec("Corrfunc"):
        settings = _best_corrfunc_settings(data)
        print(f"  Corrfunc's best settings: {settings}")
        peers["Corrfunc, no patches"] = partial(corrfunc_counts, data, settings)
    else:
        print(GET_CORRFUNC)
    peers["TreeCorr, bin_slop = 0, no patches"] = partial(treecorr_counts, data, 0)
    peers["TreeCorr, default, no patches"] = partial(treecorr_counts, data)
    if slow:
        peers["TreeCorr, default, patches"] = partial(treecorr_counts, data, patches=True)

    print(f"  {'':36}{'CPU s':>8}{'/ ours':>9}{'max |dw| / error':>18}{'max RR error':>14}")
    print(f"  {'clustercal, patches and jackknife':36}{ours:8.2f}", flush=True)
    times, exact = {}, None
    for name, peer in peers.items():
        times[name], counts = timed(peer)
        shift = np.max(np.abs(_wtheta(data, counts) - w) / errors)
        rr = counts[data.randoms[0], data.randoms[0]]
        exact = rr if exact is None else exact
        print(
            f"  {name:36}{times[name]:8.2f}{times[name] / ours:9.1f}{shift:18.1e}"
            f"{np.max(np.abs(rr / exact - 1)):14.2%}",
            flush=True,
        )
    return times


def corrfunc_counts(data: Slice, settings: dict[str, Any]) -> Counts:
    """Count every DD, DR and RR with Corrfunc."""
    terms = combinations_with_replacement(data.randoms + data.clusters, 2)
    return {(a, b): _corrfunc(a, b, data.edges, settings) for a, b in terms}


def _corrfunc(a: Points, b: Points, edges: FloatArray, settings: dict[str, Any]) -> FloatArray:
    from Corrfunc.mocks import DDtheta_mocks

    columns = {"RA1": np.degrees(a.ra), "DEC1": np.degrees(a.dec), "weights1": a.weight}
    if a is not b:
        columns |= {"RA2": np.degrees(b.ra), "DEC2": np.degrees(b.dec), "weights2": b.weight}
    found = DDtheta_mocks(
        a is b, 1, np.degrees(edges), weight_type="pair_product", **columns, **settings
    )
    return found["npairs"] * found["weightavg"]


def _best_corrfunc_settings(data: Slice) -> dict[str, Any]:
    """Try each setting on the largest RR or, where that would take minutes, on its DR."""
    randoms = data.randoms[0]
    n_pairs = len(randoms.ra) ** 2 * np.pi * np.degrees(data.edges[-1]) ** 2 / data.job.area
    other = randoms if n_pairs < 2e9 else data.clusters[0]
    return min(
        CORRFUNC_SETTINGS,
        key=lambda x: timed(partial(_corrfunc, randoms, other, data.edges, x), runs=1)[0],
    )


def treecorr_counts(data: Slice, bin_slop: float | None = None, patches: bool = False) -> Counts:
    """Count every DD, DR and RR with TreeCorr, building each tree once."""
    options = {"ra_units": "rad", "dec_units": "rad"}
    centres = {"patch_centers": data.centres} if patches else {}
    catalogues = {
        x: treecorr.Catalog(ra=x.ra, dec=x.dec, w=x.weight, **options, **centres)
        for x in data.randoms + data.clusters
    }
    counts = {}
    for a, b in combinations_with_replacement(catalogues, 2):
        counter = treecorr.NNCorrelation(
            min_sep=data.chords[0], max_sep=data.chords[-1], nbins=data.job.n_theta,
            bin_slop=bin_slop, verbose=0,
        )  # fmt: skip
        first, second = catalogues[a], catalogues[b]
        if patches:  # TreeCorr refuses a pair unless both agree on the number of patches
            first._npatch = second._npatch = len(data.centres)
        with redirect_stdout(io.StringIO()):  # it prints every empty patch
            counter.process(first, None if a is b else second, num_threads=1)
        counts[a, b] = counter.weight * (2 if a is b else 1)
    return counts


def _wtheta(data: Slice, counts: Counts) -> FloatArray:
    def fraction(a: Points, b: Points) -> FloatArray:
        possible = a.weight.sum() * b.weight.sum() - (np.sum(a.weight**2) if a is b else 0)
        return counts[(a, b) if (a, b) in counts else (b, a)] / possible

    kinds = data.clusters, data.randoms
    return np.array(
        [landy_szalay(*(fraction(a[i], b[j]) for a in kinds for b in kinds)) for i, j in data.pairs]
    )
