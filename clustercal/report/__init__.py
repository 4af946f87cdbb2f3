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
    """Write the report of some chains into a folder, and print its verdict."""
    # Imported here, so that those who only save a figure do not load CosmoSIS.
    from clustercal.config import parse_config
    from clustercal.report.command import write_report

    options = parse_config("", overrides).settings
    write_report(chains, output, options, labels=labels, parameters=parameters, style=style)
