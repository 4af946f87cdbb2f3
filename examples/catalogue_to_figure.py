"""From a catalogue of clusters to a figure of mass against richness, in about a minute.

    clustercal init work && cd work
    clustercal mock measurement/mock_selection_catalog.ini
    python examples/catalogue_to_figure.py

For your own survey, name its measurement config in place of the mock's.
"""

import clustercal

try:
    data = clustercal.measure_wtheta("measurement/mock_selection.ini")
except clustercal.InputError as error:
    raise SystemExit(f"{error}\n\n{__doc__}") from None
posterior = clustercal.load_pipeline("pipelines/mass_richness.ini", data=data)
chain = clustercal.sample(posterior, effective_samples=400)
file = clustercal.write_chain("output/example.txt", chain, overwrite=True)

[result] = clustercal.load_results(file, labels=["mock"])
plot = clustercal.plots.mass_richness(result)
print("Wrote", *plot.save("output/example_mass_richness"))
ln_mass, error = result.masses_at_pivot["M200m"]
print(f"ln(M200m / Msun) = {ln_mass:.2f} +- {error:.2f} at the pivot")
