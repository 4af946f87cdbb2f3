"""Draw the README's figure of the light cones' fits against their truth.

Run it in the project's root, after these tests have kept their fits in output/validation/:

    pytest -m validation tests/validation/test_*light_cones.py
"""

import json
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

FITS = Path("output/validation/light_cones")


class Series(NamedTuple):
    """One kind of fit: its folder, and how it is drawn. `offset` moves it aside from the others."""

    folder: str
    label: str
    colour: str
    marker: str
    offset: float


CLUSTERING = (
    Series("usual_clustering", "usual: w(θ), no selection", "0.6", "s", -0.25),
    Series("photoz", "clustercal, photo-zs", "tab:blue", "o", 0.0),
    Series("spectra", "clustercal, 80% spectra", "tab:orange", "D", 0.25),
)
JOINT = (
    Series("usual_joint", "usual: counts and lensing, no selection", "0.6", "s", -0.15),
    Series("joint", "clustercal: joint.ini", "tab:blue", "o", 0.15),
)


def draw(panel: Axes, kinds: tuple[Series, ...], quantity: int, label: str) -> None:
    """Draw one quantity's miss and error, for each cone that the first kind of fit has."""
    cones = sorted((x.stem for x in (FITS / kinds[0].folder).iterdir()), key=lambda x: x[2:6] + x)
    for kind in kinds:
        files = {x: FITS / kind.folder / f"{name}.json" for x, name in enumerate(cones)}
        fits = {x: json.loads(file.read_text()) for x, file in files.items() if file.exists()}
        miss, error = ([fit[key][quantity] for fit in fits.values()] for key in ("miss", "error"))
        style = {"fmt": kind.marker, "color": kind.colour, "markersize": 4, "label": kind.label}
        panel.errorbar(np.array(list(fits)) + kind.offset, miss, error, **style)
    panel.axhline(0, color="black", linewidth=0.8)
    names = [name.split("_") for name in cones]
    has_both = len({depth for _, depth, _ in names}) > 1
    ticks = [f"{box}{finder}" + f"\n{depth}" * has_both for box, depth, finder in names]
    panel.set_xticks(range(len(cones)), ticks)
    panel.set(ylabel=f"{label}, less the truth", xlabel="box and finder")


def main() -> None:
    """Write docs/light_cones.png."""
    layout = [["clustering"] * 3, ["mass", "omega_m", "s_8"]]
    figure, panels = plt.subplot_mosaic(layout, figsize=(9, 6), layout="constrained")
    draw(panels["clustering"], CLUSTERING, 0, "ln M")
    panels["clustering"].legend(
        title="Masses from clustering alone", loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3
    )
    for quantity, (name, label) in enumerate(
        {"mass": "ln M", "omega_m": "Ωₘ", "s_8": "S₈"}.items()
    ):
        draw(panels[name], JOINT, quantity, label)
    keys = panels["mass"].get_legend_handles_labels()
    title = "Masses and cosmology together, on the deep cones with photo-zs"
    figure.legend(*keys, title=title, loc="outside lower center", ncols=2)
    figure.savefig("docs/light_cones.png", dpi=110)


if __name__ == "__main__":
    main()
