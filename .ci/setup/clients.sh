# Installs third-party clients for tests/interop in a separate environment, at the versions that
# docs/guides/clients.md lists.
python_clients=(
    'pydantic-ai-slim[anthropic,openai]==2.85.0'
    'langchain-anthropic==1.9.3'
    'openai-agents==0.30.0'
    'openai==3.77.0'
)
node_clients=('@anthropic-ai/sdk@1.25.0')

clients_directory="$CI_CACHE/clients-$(echo "${python_clients[@]}" "${node_clients[@]}" | cksum | cut -d ' ' -f 1)"
if ! command -v npm >/dev/null; then
    [ -x "$CI_CACHE/node/bin/npm" ] ||
        micromamba create --yes --quiet --prefix "$CI_CACHE/node" --channel conda-forge nodejs
    export PATH="$PATH:$CI_CACHE/node/bin"
fi
if [ ! -e "$clients_directory/installed" ]; then
    python -m venv "$clients_directory/python"
    "$clients_directory/python/bin/pip" install --quiet "${python_clients[@]}"
    npm install --silent --no-package-lock --no-audit --ignore-scripts --prefix "$clients_directory" "${node_clients[@]}"
    touch "$clients_directory/installed"
fi
export TEST_CLIENTS_PYTHON="$clients_directory/python/bin/python"
export TEST_CLIENTS_NODE_MODULES="$clients_directory/node_modules"
