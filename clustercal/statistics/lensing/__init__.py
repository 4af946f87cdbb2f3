"""Weak lensing by the clusters: stacked profiles, or the mean masses fitted to them."""
