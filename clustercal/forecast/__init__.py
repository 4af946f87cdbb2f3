"""Forecasts for any pipeline, and for planned surveys (Wu, Rozo & Wechsler 2008)."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.files import Outputs, write_text
from clustercal.forecast.fisher import Forecast, forecast, format_table, summarise
from clustercal.forecast.model import CountsModel
from clustercal.forecast.settings import read_forecast
from clustercal.version import VERSION

__all__ = ["CountsModel", "Forecast", "forecast", "read_forecast", "run"]


def run(
    survey: str | None = None,
    cosmology: str | None = None,
    scatter: float | None = None,
    r: float | None = None,
    as_json: bool = False,
    output: str | None = None,
    overrides: Sequence[str] = (),
    wtheta: bool = False,
    paper: str | None = None,
    pipeline: str | None = None,
    variables: Sequence[str] = (),
    sources: Sequence[float] | None = None,
) -> None:
    """Print the forecast of a survey or a pipeline, as a table or as JSON. `output` gets both.

    With `paper`, write the counterparts of the paper's figures and Table 3 to that folder instead.

    For a pipeline, the JSON has `fiducial`, `errors`, `priors` and `covariance`. For a survey it
    has:

    - `errors_fixed_r`, `errors_free_r`: the errors with r known, and marginalised over.
    - `errors_modified`: the errors that a fit without assembly bias reports.
    - `shift_over_sigma`, `direct_shift_over_sigma`: that fit's bias over its error, to linear order
      and by maximising a likelihood.
    - `shift_trusted`: false if those two disagree, or if the shift implies a negative variance.

    `--wtheta` refuses over 5,000 values of w, and a sample of under 10 clusters.

    ### Forecasts of counts in cells

    These follow Wu, Rozo & Wechsler (2008). Where that paper is silent:

    - The built-in cosmologies are flat, with constant w and no massive neutrinos. ln delta_zeta,
      n_s, ln(Omega_b h^2) and ln(Omega_m h^2) have priors of 0.01, and A_s = delta_zeta^2 at k =
      0.05 / Mpc.
    - The paper's surveys use the mass function of Jenkins et al. (2001), chosen for its agreement
      with Table 3, and the bias of Sheth, Mo & Tormen (2001).
    - Cells are independent cylinders with the linear P(k). Redshifts are exact.
    - The bias at concentration c', a unit Gaussian, is (p + q c' + s c'^2) / (p + s) times the
      mean, with y = 0.33 ln(M / M*), p = 0.95 + 0.042 y, q = 0.1 - 0.22 (e^y + y) / (1 + e^y) and s
      = 1.61 (1 - p). These coefficients are attributed to Wechsler et al. (2006), which we have not
      seen. Every shift depends on them. [N-body halos](results.md#assembly-bias) confirm their
      sign.
    - Eq. 18 as printed differentiates the whole covariance in one term, and the sample covariance
      in the other. We use the latter in both, which agrees better with a direct fit. Only `--paper`
      draws the printed form.
    """
    if variables and pipeline is None:
        raise InputError("-v changes the values file of a --pipeline. For a survey, use -p.")
    if sources and pipeline is None:
        raise InputError("--sources adds lensing to a --pipeline. Give one, such as joint.ini.")
    # Matplotlib and the projection take longer to import than a forecast of counts takes to run.
    if paper is not None:
        if {survey, cosmology, scatter, r, output} != {None} or as_json or overrides or wtheta:
            raise InputError("--paper uses the paper's own settings. Remove the other options.")
        from clustercal.forecast.paper import write_paper

        print(write_paper(Path(paper)), end="")
        return

    if pipeline is not None:
        if {cosmology, scatter, r} != {None} or wtheta:
            raise InputError("--pipeline takes all its settings from its files, -p and -v.")
        from clustercal.forecast import pipeline as of_pipeline

        summary = of_pipeline.forecast_pipeline(pipeline, overrides, variables, sources)
        _deliver(summary, of_pipeline.format_table(summary), as_json, output)
        return

    settings = read_forecast(survey or "", cosmology, scatter, r, overrides)
    if wtheta:
        from clustercal.forecast import calibration

        planned = calibration.forecast_calibration(*settings)
        summary = calibration.summarise(planned)
        _deliver(summary, calibration.format_table(summary), as_json, output, data=planned.data)
        return

    result = forecast(CountsModel(*settings))
    summary = summarise(result)
    _deliver(summary, format_table(summary), as_json, output, result)


def _deliver(
    summary: dict[str, Any],
    table: str,
    as_json: bool,
    output: str | None,
    drawn: Forecast | None = None,
    data: DataSet | None = None,
) -> None:
    text = json.dumps({"version": VERSION} | summary, indent=2, allow_nan=False) + "\n"
    if output is not None:
        probe = summary["probe"]
        with Outputs(Path(output), "forecast", label=probe).writing() as new:
            write_text(new / f"{probe}.json", text)
            write_text(new / f"{probe}.txt", table)
            if data:
                from clustercal.data import write_datavector

                write_datavector(new / f"{probe}.fits", data)
            if drawn:
                from clustercal.forecast.paper import save_survey_figure

                save_survey_figure(drawn, new / "dark_energy")
    print(text if as_json else table, end="")
