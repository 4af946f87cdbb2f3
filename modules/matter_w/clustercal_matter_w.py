"""CosmoSIS module: the angular correlation of matter, through each pair of redshift windows."""

from functools import partial

from cosmosis import DataBlock

from clustercal.host.matter_terms import matter_terms
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup, Stage
from clustercal.probes.wtheta import Physics, plan_projection


class MatterW(Stage):
    """Writes ``matter_w/terms``: w_dd, w_dv, w_vd and w_vv for every row, end to end."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        physics = Physics(
            **{name: setup.options.flag(name, default) for name, default in vars(Physics()).items()}
        )
        plan = partial(plan_projection, self.data.samples, self.data.require("wtheta"))
        self.terms = matter_terms(self, setup, physics, plan)

    def run(self, block: DataBlock) -> None:
        """Write the four terms."""
        block.put_double_array_1d("matter_w", "terms", self.terms(block))


setup, execute = module_functions(MatterW)
