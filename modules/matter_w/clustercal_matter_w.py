"""CosmoSIS module: the angular correlation of matter, through each pair of redshift windows."""

from clustercal.host.patches import module_functions
from clustercal.inference.pair_stages import MatterStage


class MatterW(MatterStage):
    """Writes ``matter_w/terms``: w_dd, w_dv, w_vd and w_vv for every row, end to end."""


__getattr__ = module_functions(MatterW)
