#!/usr/bin/env bash
# Runs the tests on the lowest version of each dependency that pyproject.toml allows.
set -euo pipefail
cd "$(dirname "$0")/.."
temp_directory="$(mktemp -d)"
trap 'rm -rf "$temp_directory"' EXIT

# Only runtime dependencies use their lowest versions. The test tools use their latest.
uv venv --quiet --python python3 "$temp_directory/venv"
uv pip compile --quiet --python "$temp_directory/venv" --resolution lowest-direct --no-deps --only-binary :all: \
    --extra sdk --extra postgres --output-file "$temp_directory/lowest.txt" pyproject.toml
# The `mcp` extra needs a newer web server than compactd does, so it and its tests are excluded.
# The test client of the lowest Starlette needs httpx.
uv pip install --quiet --python "$temp_directory/venv" --compile-bytecode --constraint "$temp_directory/lowest.txt" \
    --excludes <(echo mcp) -e '.[dev]' httpx
# The interop tests are slow, and do not depend on these versions.
"$temp_directory/venv/bin/pytest" --quiet --ignore tests/interop
