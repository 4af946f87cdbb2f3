"""Figures, tables and summaries of chains: `clustercal report`."""

from collections.abc import Sequence
from pathlib import Path


def run(
    chains: Sequence[str | Path],
    output: str | Path,
    overrides: Sequence[str] = (),
    labels: Sequence[str] | None = None,
    parameters: Sequence[str] = (),
    style: str | None = None,
) -> None:
    """Write the report of some chains into a folder, and print its verdict.

    It reads chains of emcee, zeus, metropolis, nautilus, dynesty, multinest, polychord, apriori and
    grid, with their weights and without burn-in. Files of one posterior and one sampler are joined.
    Up to six different chains are overlaid, and the figures of the survey are those of the first.
    maxlike and fisher count as unconverged; their one point is tabulated with Gaussian errors.

    ### Figures and tables

    An item appears where the inputs allow it. `figures/` has one for each function of
    [`plots`](python_reference.md#plots), with a number where there are several: `wtheta_z1`,
    `likelihood_1`. Your own likelihood is drawn if it writes `data_vector/NAME_data`, `_theory` and
    `_inverse_covariance`. Blind counts show only their residuals. The CSV of a contour plot holds
    2,000 samples of equal weight.

    `tables/` has `parameters.tex`, `masses.tex` (at the pivot), `bias.tex`, `chi2.tex` (of each
    likelihood), `null_tests.tex`, `evidence.tex`, `tension.tex` and, for a reproduction,
    `reproduction.tex`. With several chains, their tables are numbered: `parameters_1.tex`. In
    `getdist/`, further chains are `chain2` and so on.

    ### summary.json

    The top level describes the first chain, and `chains` has the same keys for each.

    - `quotable`, `failures`: check this first. If it is false, no number here is a result.
    - `cautions`: the verdict's warnings about the chain.
    - `converged`, `problem`: the sampler's part of the verdict.
    - `blind`: whether the data were blinded.
    - `reproduces`: the paper, for a reproduction.
    - `parameters`: for each name, such as `mass_richness--ln_a`, its `mean`, `sd`, `ess` (effective
      samples), `best`, `truth`, `at_prior_edge`, `set_by_prior` and `prior_pull`. Quote `mean`:
      along a direction that the data leave flat, `best` is arbitrary.
    - `derived`: the `mean` and `sd` of each `extra_output`.
    - `chi2`, `dof`, `p_value`: over the likelihoods that give a chi2.
    - `posterior_predictive`: for each likelihood, the chance that data drawn from the posterior fit
      worse.
    - `log_evidence`, `log_evidence_sd`: null unless the sampler [gives
      them](report.md#comparing-chains).
    - `evidence_ratios`, `tensions`: at the top level only, an entry for each two `chains`.
    - `mass_at_pivot`: the headline's `richness`, `z`, `ln_m200m`, `sd`, `scatter` and
      `one_minus_b`; its `slopes` with `omega_m` and `sigma_8`; and the `cosmology` that it holds
      for. It is null unless `quotable`.
    - `ln_mass_at_pivot`: the `mean` and `sd` in `M200m`, `M200c` and `M500c`. It is empty unless
      `quotable`.
    - `bias`: each sample's `mean` and `sd`.
    - `null_tests`: each one's `name`, `chi2`, `dof` and `p_value`. The verdict counts those that
      are `decisive`.
    - `surveys`: for each `data_file`, its masses, `bias`, `null_tests` and
      `against_shared_relation`. Those beside this list are the first survey's.

    ### How the numbers are found

    With a fixed cosmology, the slopes of the mass with cosmology are the fit's linear response,
    which is within 0.15 of refitting. Other fixed parameters, `h0` and `omega_b` among them, keep
    their values. With a varied cosmology the slopes are a regression over the chain.

    A forward model's masses come from 400 samples, so their errors are good to 4%. If CAMB runs at
    every point, they and the biases come from 60 (10%), and chi2 is that of the best sample.

    In the verdict, a prior is the range, the priors file and `gaussian_prior` together. The degrees
    of freedom are the data less the combinations of parameters that they determine. A pull is the
    shift of the mean, over the root of the prior's variance less the posterior's. A parameter is
    "set by its prior" if it keeps 80% of the prior's width, and its mean moves by under 0.4 of that
    width. It is at an edge if 4.5% of the posterior lies within half a standard deviation of it.
    """
    # Imported here, so that those who only save a figure do not load CosmoSIS.
    from clustercal.config import parse_config
    from clustercal.report.command import write_report

    options = parse_config("", overrides).settings
    write_report(chains, output, options, labels=labels, parameters=parameters, style=style)
