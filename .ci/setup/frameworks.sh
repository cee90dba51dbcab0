# Installs the agent frameworks for tests/integrations in a separate environment, at the versions that
# docs/guides/frameworks.md lists. The adapters run in it, so compactd's dependencies are installed too.
framework_packages=('langchain==1.7.1' 'pydantic-ai-slim==2.85.0' 'openai-agents==0.30.0')

frameworks_venv="$CI_CACHE/frameworks-$(echo "${framework_packages[@]}" | cat - pyproject.toml | cksum | cut -d ' ' -f 1)"
if [ ! -e "$frameworks_venv/installed" ]; then
    python -m venv "$frameworks_venv"
    "$frameworks_venv/bin/pip" install --quiet "${framework_packages[@]}" pytest .
    touch "$frameworks_venv/installed"
fi
export TEST_FRAMEWORKS_PYTHON="$frameworks_venv/bin/python"
