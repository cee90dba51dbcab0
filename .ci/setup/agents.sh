# Installs the agent CLIs for tests/interop in a separate directory, with the Node version that they require.
agent_packages=(
    'node@22'
    '@anthropic-ai/claude-code@2.1.358'
    '@openai/codex@0.177.4'
    '@earendil-works/pi-coding-agent@1.11.0'
    'opencode-ai@1.19.5'
)

if ! command -v npm >/dev/null; then
    [ -x "$CI_CACHE/node/bin/npm" ] ||
        micromamba create --yes --quiet --prefix "$CI_CACHE/node" --channel conda-forge nodejs
    export PATH="$PATH:$CI_CACHE/node/bin"
fi
agents_directory="$CI_CACHE/agents-$(echo "${agent_packages[@]}" | cksum | cut -d ' ' -f 1)"
if [ ! -e "$agents_directory/installed" ]; then
    npm install --silent --no-package-lock --no-audit --prefix "$agents_directory" "${agent_packages[@]}"
    touch "$agents_directory/installed"
fi
export TEST_AGENTS_BIN="$agents_directory/node_modules/.bin"
