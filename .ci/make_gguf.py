"""Download SmolLM2-135M-Instruct and save it as GGUF, which llama.cpp and Ollama load.

Usage: make_gguf.py OUTPUT_PATH. Requires gguf, huggingface-hub, ml-dtypes and safetensors.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (registers the checkpoint's bfloat16 dtype with numpy)
import numpy
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def add_hyperparameters(writer, config):
    for setting, add_value in {
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "max_position_embeddings": writer.add_context_length,
        "num_attention_heads": writer.add_head_count,
        "num_hidden_layers": writer.add_block_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
    }.items():
        add_value(config[setting])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)


def add_tokenizer(writer, model_directory):
    tokens, _, token_types = zip(*gguf.BpeVocab(model_directory).all_tokens(), strict=True)
    added_token_ids = {
        token["id"] for token in json.loads((model_directory / "tokenizer.json").read_bytes())["added_tokens"]
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [
            gguf.TokenType.CONTROL if token_id in added_token_ids else gguf.TokenType.NORMAL
            for token_id in range(len(token_types))
        ]
    )
    gguf.SpecialVocab(model_directory, load_merges=True).add_to_gguf(writer)


def interleave_rotary_rows(matrix, head_size):
    """Reorder the rows of `matrix` for RoPE: Transformers pairs row i with i + half, llama.cpp with i + 1."""
    half = head_size // 2
    row_offsets = [row for index in range(half) for row in (index, index + half)]
    return matrix[[head + row for head in range(0, len(matrix), head_size) for row in row_offsets]]


def add_weights(writer, model_directory, config):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for source_name, tensor in load_file(model_directory / "model.safetensors").items():
        name = names.get_name(source_name.removesuffix(".weight")) + ".weight"
        weights = tensor.astype(numpy.float32)
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            weights = interleave_rotary_rows(weights, config["hidden_size"] // config["num_attention_heads"])
        quantization_type = gguf.GGMLQuantizationType["Q8_0" if weights.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(weights, quantization_type), raw_dtype=quantization_type)


def main(output_path):
    paths = [Path(hf_hub_download(REPOSITORY, name)) for name in FILES]
    model_directory = paths[0].parent
    config = json.loads(paths[0].read_bytes())
    partial_path = output_path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial_path, "llama")
    add_hyperparameters(writer, config)
    add_tokenizer(writer, model_directory)
    add_weights(writer, model_directory, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial_path.replace(output_path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
