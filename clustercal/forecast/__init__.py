"""Forecasts for any pipeline, and for planned surveys (Wu, Rozo & Wechsler 2008)."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.files import Outputs, write_text
from clustercal.forecast.analysis import Forecast, forecast, format_table, summarise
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
