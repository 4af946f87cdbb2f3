"""w(theta): the angular correlation of clusters, and of clusters with galaxies."""
