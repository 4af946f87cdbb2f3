"""CosmoSIS module: the likelihood of xi(R, pi) or, where the data lack it, of w(theta)."""

from clustercal.host.patches import module_functions
from clustercal.inference.pair_stages import ClusteringStage


class ClusteringLikelihood(ClusteringStage):
    """Fits one statistic of the pairs, with what else the data say of the photo-z errors."""


__getattr__ = module_functions(ClusteringLikelihood)
