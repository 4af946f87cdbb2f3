"""CosmoSIS module: the angular correlation of matter, through each pair of redshift windows."""

from cosmosis import DataBlock

from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup, Stage
from clustercal.parameters import PHOTOZ_SCALE
from clustercal.statistics.projection import Physics


class MatterW(Stage):
    """Writes ``matter_w/terms``: w_dd, w_dv, w_vd and w_vv for every row, end to end."""

    Options = Physics
    takes_cosmologies = True
    parameters = (PHOTOZ_SCALE,)

    def __init__(self, setup: Setup, options: Physics) -> None:
        super().__init__(setup, options)
        self.terms = self.model.use("wtheta", options).matter

    def run(self, block: DataBlock) -> None:
        """Write the four terms."""
        block.put_double_array_1d("matter_w", "terms", self.terms(self.point(block)))


__getattr__ = module_functions(MatterW)
