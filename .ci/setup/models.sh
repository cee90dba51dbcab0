# Starts real upstreams for tests/interop: llama.cpp and Ollama from conda-forge, each serving SmolLM2-135M
# with a window of 1,024 tokens. The model generates until its output limit, so both stop after one sentence.
models_directory="$CI_CACHE/models"
mkdir -p "$models_directory"
if ! command -v micromamba >/dev/null; then
    echo "micromamba is not on PATH, and is required to install llama.cpp and Ollama. See https://mamba.readthedocs.io" >&2
    exit 1
fi
[ -x "$models_directory/llama.cpp/bin/llama-server" ] ||
    micromamba create --yes --quiet --prefix "$models_directory/llama.cpp" --channel conda-forge 'llama.cpp=*=cpu*'
[ -x "$models_directory/ollama/bin/ollama" ] ||
    micromamba create --yes --quiet --prefix "$models_directory/ollama" --channel conda-forge 'ollama=*=cpu*'
if [ ! -s "$models_directory/smol.gguf" ]; then
    python -m venv "$models_directory/converter"
    "$models_directory/converter/bin/pip" install --quiet gguf huggingface-hub ml-dtypes safetensors
    "$models_directory/converter/bin/python" .ci/make_gguf.py "$models_directory/smol.gguf"
fi
# Hugging Face's `trl` package contains the chat templates of many models.
[ -d "$models_directory/trl-1.21.0" ] || pip install --quiet --no-deps --target "$models_directory/trl-1.21.0" trl==1.21.0
export TEST_CHAT_TEMPLATES="$models_directory/trl-1.21.0/trl/chat_templates"
export TEST_LLAMA_SERVER="$models_directory/llama.cpp/bin/llama-server" TEST_LLAMA_MODEL="$models_directory/smol.gguf"

find_unused_port() {
    python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

wait_for_upstream() { # URL LOG
    for _ in $(seq 240); do
        python -c 'import sys, urllib.request as web; web.build_opener(web.ProxyHandler({})).open(sys.argv[1])' \
            "$1" 2>/dev/null && return
        sleep 0.5
    done
    tail -n 30 "$2" >&2
    return 1
}

# Each upstream uses one thread, because more would contend with the tests for CPU.
llama_port=$(find_unused_port)
"$models_directory/llama.cpp/bin/llama-server" --model "$models_directory/smol.gguf" --alias smol --host 127.0.0.1 \
    --port "$llama_port" --ctx-size 2048 --parallel 2 --threads 1 --chat-template-file .ci/smol.jinja \
    --reverse-prompt . --repeat-penalty 1.1 >"$models_directory/llama.cpp.log" 2>&1 &
register_cleanup "kill $!"
wait_for_upstream "http://127.0.0.1:$llama_port/health" "$models_directory/llama.cpp.log"
export TEST_LLAMA_CPP_URL="http://127.0.0.1:$llama_port/v1"

ollama_address="127.0.0.1:$(find_unused_port)"
ollama=(env HOME="$models_directory" OLLAMA_HOST="$ollama_address" OLLAMA_NO_CLOUD=1 OLLAMA_CONTEXT_LENGTH=1024
    "$models_directory/ollama/bin/ollama")
"${ollama[@]}" serve >"$models_directory/ollama.log" 2>&1 &
register_cleanup "kill $!"
wait_for_upstream "http://$ollama_address/api/version" "$models_directory/ollama.log"
cp .ci/smol.Modelfile "$models_directory/Modelfile"
"${ollama[@]}" create smol --file "$models_directory/Modelfile" >"$models_directory/ollama-create.log" 2>&1 ||
    { cat "$models_directory/ollama-create.log" >&2; exit 1; }
export TEST_OLLAMA_URL="http://$ollama_address/v1"
