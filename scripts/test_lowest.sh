#!/usr/bin/env bash
# Run the tests on the lowest version of each dependency that pyproject.toml allows, in a temporary
# environment. Any arguments go to pytest.
set -euo pipefail

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

python - >"$folder/floors.txt" <<'END'
import re, tomllib

with open("pyproject.toml", "rb") as file:
    for requirement in tomllib.load(file)["project"]["dependencies"]:
        if not (floor := re.match(r"([\w-]+)>=([\d.]+)", requirement)):
            raise SystemExit(f"pyproject.toml gives {requirement} no lowest version. Add one.")
        print(f"{floor[1]}=={floor[2]}")
END

PIP_CONSTRAINT="$folder/floors.txt" scripts/make_env.sh "$folder/env"
PATH="$folder/env/bin:$PATH" XDG_CACHE_HOME="$folder/cache" pytest "$@"
