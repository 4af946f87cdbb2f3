"""Rewrite tests/frozen_likelihoods.json, after a deliberate change to the physics.

Run it in the project's root. It keeps each case's points, and prints how far each ln L moved.
"""

import argparse
import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, ".")
from tests import test_frozen_likelihoods as frozen

# How far the points lie from the start, as shares of each parameter's range.
STEPS = (0.0, 0.02, -0.03)


def new_points(case: str) -> dict[str, Any]:
    """Return ranges and points from today's values file. The cosmology stays at its start."""
    posterior = frozen.load(case)
    is_varied = np.array([not name.startswith("cosmological") for name in posterior.names])
    lower, upper = posterior.lower, posterior.upper
    zigzag = is_varied * (upper - lower) * np.cos(np.arange(len(lower)))
    points = np.clip(posterior.start + np.outer(STEPS, zigzag), lower, upper)
    return {
        "ranges": {posterior.names[i]: [lower[i], upper[i]] for i in np.flatnonzero(is_varied)},
        "points": [posterior.fixed | dict(zip(posterior.names, x, strict=True)) for x in points],
    }


def main() -> None:
    """Freeze the cases."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="those to freeze; by default all")
    parser.add_argument("--new-points", action="store_true", help="from today's values files")
    arguments = parser.parse_args()
    shipped = {path.stem for path in Path("pipelines").glob("*.ini")} - frozen.NOT_FROZEN
    names = sorted(shipped | frozen.VARIANTS.keys())
    cases = {name: each for name, each in frozen.cases().items() if name in names}
    for case in arguments.cases or names:
        stored = new_points(case) if arguments.new_points or case not in cases else cases[case]
        with tempfile.TemporaryDirectory() as folder:
            found = frozen.log_likelihoods(frozen.load_frozen(case, stored, Path(folder)), stored)
        for name, before in stored.get("ln_like", {}).items():
            moved = np.abs(np.subtract(found.get(name, np.nan), before)).max()
            print(f"{case}: {name} moved by {moved:.2g}")
        cases[case] = stored | {"ln_like": found}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(cases[name])}" for name in sorted(cases))
    frozen.FROZEN.write_text(f'{{"camb": "{version("camb")}", "cases": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    main()
