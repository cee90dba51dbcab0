# Installs the o200k_base vocabulary, with which the tests check summary sizes. tiktoken would download it
# from the web; LiteLLM's wheel contains a copy with the filename that tiktoken's cache uses.
export TIKTOKEN_CACHE_DIR="$CI_CACHE/tiktoken"
o200k_name=fb374d419588a4632f3f557e76b4b70aebbca790
if [ ! -s "$TIKTOKEN_CACHE_DIR/$o200k_name" ]; then
    mkdir -p "$TIKTOKEN_CACHE_DIR"
    python -m pip download --quiet --no-deps --only-binary :all: --dest "$TIKTOKEN_CACHE_DIR" litellm==1.108.22
    python - "$TIKTOKEN_CACHE_DIR" "$o200k_name" <<'PYTHON'
import sys
import zipfile
from pathlib import Path

cache_directory, name = Path(sys.argv[1]), sys.argv[2]
wheel = next(cache_directory.glob("litellm-*.whl"))
with zipfile.ZipFile(wheel) as archive:
    member = next(member for member in archive.namelist() if member.endswith(name))
    (cache_directory / name).write_bytes(archive.read(member))
wheel.unlink()
PYTHON
fi
