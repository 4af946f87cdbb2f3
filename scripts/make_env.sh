#!/usr/bin/env bash
# Build the environment in the folder $1: from conda-forge if a conda client is on PATH, else with pip.
# ROUTE=pip takes pip regardless.
set -euo pipefail

prefix=$1
[[ $prefix = /* ]] || prefix="$PWD/$prefix"
conda=$(command -v micromamba || command -v mamba || command -v conda || true)
rm -rf "$prefix"

if [ -n "$conda" ] && [ "${ROUTE:-}" != pip ]; then
    "$conda" env create --yes --quiet --prefix "$prefix" --file environment.yml
    # pymangle is source only; `run` points pip at the C compiler that CosmoSIS brings along.
    "$conda" run --prefix "$prefix" python -m pip install --quiet --editable ".[dev]"
    exit
fi

if ! command -v gfortran >/dev/null || ! command -v gsl-config >/dev/null; then
    packages="gcc g++ gfortran make liblapack-dev libgsl-dev python3-venv python3-dev"
    if ! command -v apt-get >/dev/null; then
        echo "CosmoSIS needs gfortran, LAPACK and GSL to build. Run this, then make again:" >&2
        echo "    brew install micromamba    # or any other way to put micromamba or conda on PATH" >&2
        exit 1
    elif [ "$(id -u)" != 0 ]; then
        echo "CosmoSIS needs gfortran, LAPACK and GSL to build. Run this, then make again:" >&2
        echo "    sudo apt-get update && sudo apt-get install -y $packages" >&2
        exit 1
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $packages
fi
"${PYTHON:-python3}" -m venv "$prefix"
"$prefix/bin/python" -m pip install --quiet --editable ".[dev]"
