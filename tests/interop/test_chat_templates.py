"""Tests that real chat templates in llama.cpp accept generation and summary requests in a tool loop.

The test model was not trained on these templates, so its output is not checked.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.gateway import ON_DEMAND_BETA, start_gateway, wait_until
from tests.support.messages import (
    make_assistant_message,
    make_system_message,
    make_tool,
    make_tool_result,
    make_tool_use,
    make_user_message,
)

TEMPLATES = ("mistral_nemo", "mistral_7b_v0_3", "qwen2_5", "qwen3_8", "gemma3", "gemma4")
TOOL_LOOP = [
    make_user_message("Count the jars."),
    make_assistant_message(
        "I will look.", make_tool_use("toolu_01first", shelf=1), make_tool_use("toolu_01second", shelf=2)
    ),
    make_user_message(
        make_tool_result("toolu_01first", "3 jars"), make_tool_result("toolu_01second", "4 jars")
    ),
    make_assistant_message(make_tool_use("toolu_01third", shelf=3)),
    make_user_message(make_tool_result("toolu_01third", "5 jars")),
]


@pytest.fixture(params=TEMPLATES)
def llama_cpp_server(request, tmp_path):
    if "TEST_CHAT_TEMPLATES" not in os.environ:
        pytest.skip("needs .ci/setup/models.sh")
    template_path = Path(os.environ["TEST_CHAT_TEMPLATES"], f"{request.param}.jinja")
    log_path = tmp_path / "log"
    command = [os.environ["TEST_LLAMA_SERVER"], "--model", os.environ["TEST_LLAMA_MODEL"], "--port", "0"]
    command += [
        "--chat-template-file",
        template_path,
        "--ctx-size",
        "4096",
        "--parallel",
        "1",
        "--threads",
        "1",
    ]
    with log_path.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            match = wait_until(lambda: re.search(r"listening on (\S+)", log_path.read_text(errors="replace")))
            yield request.param, match[1]
        finally:
            process.kill()


@pytest.mark.timeout(600)
def test_chat_template_accepts_tool_loop_and_summary_request(llama_cpp_server):
    template_name, url = llama_cpp_server
    request = {"model": "smol", "max_tokens": 2, "system": "Be brief.", "tools": [make_tool("lookup")]}
    request |= {"betas": [ON_DEMAND_BETA], "extra_body": {"temperature": 0}}
    if template_name == "gemma3":  # This template does not support tools, so earlier calls are sent as text.
        request["tool_choice"] = {"type": "none"}
    thinking = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    turns = [
        {"messages": TOOL_LOOP[:1], **thinking},
        {"messages": TOOL_LOOP[:3], "thinking": {"type": "disabled"}},
        {"messages": TOOL_LOOP},
        {
            "messages": [
                *TOOL_LOOP,
                make_user_message("Skip the top shelf."),
                make_system_message("The shop is closing."),
            ]
        },
        {"messages": TOOL_LOOP, "compaction": {"type": "summarize"}},
    ]
    with start_gateway(None, "--upstream", f"{url}/v1") as gateway:
        client = gateway.make_client("key", default_headers={"anthropic-version": "2023-06-01"})
        usages = [client.beta.messages.create(**request, **turn).usage.iterations[0] for turn in turns]
    prompt_token_counts = [usage.input_tokens + usage.cache_read_input_tokens for usage in usages]
    assert usages[-1].type == "compaction"
    assert prompt_token_counts[1:] == sorted(set(prompt_token_counts[1:]))
