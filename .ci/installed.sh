#!/usr/bin/env bash
# Installs compactd from a built wheel and from a git URL, each in a clean environment, and compacts a file.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
temp_directory="$(mktemp -d)"
trap 'rm -rf "$temp_directory"' EXIT
cd "$temp_directory"
cp "$checkout/examples/agent-conversation.json" .

uv build --quiet --wheel --out-dir . "$checkout"
for source in ./compactd-*.whl "git+file://$checkout"; do
    uv venv --quiet --clear --python python3 clean
    uv pip install --quiet --python clean "$source"
    clean/bin/compactd compact agent-conversation.json >summary.txt
    grep --quiet 'Never edit anything under migrations/' summary.txt
    clean/bin/compactd --help >/dev/null
done
