"""Compare other summarizers with the record at equal size: `rivals.py CLIFF_PYTHON LOGS PROBES SUMMARIES`.

Each file in SUMMARIES contains `{"summary": ...}`: Claude Code's summary of the log at the same path in LOGS.
"""

import argparse
import json
import subprocess
from pathlib import Path
from statistics import mean

from probes import compute_answer_rate, read_probe_cases, render_full_text
from retention import compute_retention_rate, extract_user_sentences, find_edited_files

from compactd.formats import read_conversation
from compactd.record import build_summary

# CliffCompaction has no budget. It retains the first request, and shortens every turn but the latest.
CLIFF_SCRIPT = """
import json, sys
from cliffcompaction.cliff import compact
from cliffcompaction.config import Config
from cliffcompaction.dialects.anthropic import DIALECT
messages = json.load(sys.stdin)
result = compact(messages, DIALECT, Config(keep_recent=0))
json.dump(result.messages if result else messages, sys.stdout)
"""


def estimate_tokens(text):
    return len(text.encode()) // 4


def score_summary_pair(baseline_summary, messages):
    """Yield `baseline_summary` and a record of the same size, each with its scores."""
    for text in (baseline_summary, build_summary(messages, estimate_tokens(baseline_summary))):
        yield (
            text,
            [
                estimate_tokens(text),
                compute_retention_rate(extract_user_sentences(messages), text),
                compute_retention_rate(find_edited_files(messages), text),
            ],
        )


def print_table_rows(names, rows):
    for name, scores in zip(names, zip(*rows, strict=True), strict=True):
        size, *rates = (
            mean(score for score in column if score is not None) for column in zip(*scores, strict=True)
        )
        print(f"| {name} | {len(scores)} | {size:,.0f} | {' | '.join(f'{score:.0%}' for score in rates)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("python", "directory", "probes", "summaries"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    print("| | Transcripts | Tokens | User's sentences | Edited files | Probes |\n|---|--:|--:|--:|--:|--:|")
    rows = []
    for file in sorted(arguments.summaries.rglob("*.json")):
        log = arguments.directory / file.relative_to(arguments.summaries)
        messages = read_conversation(log.read_bytes()).body["messages"]
        rows.append(
            [scores for _, scores in score_summary_pair(json.loads(file.read_bytes())["summary"], messages)]
        )
    print_table_rows(["Claude Code", "compactd"], rows)
    rows = []
    for case in read_probe_cases([arguments.probes], [arguments.directory]):
        command = [arguments.python, "-c", CLIFF_SCRIPT]
        process = subprocess.run(
            command, input=json.dumps(case.messages), capture_output=True, text=True, check=True
        )
        scored_summaries = score_summary_pair(render_full_text(json.loads(process.stdout)), case.messages)
        rows.append([[*scores, compute_answer_rate(case, text)] for text, scores in scored_summaries])
    print_table_rows(["CliffCompaction", "compactd"], rows)


if __name__ == "__main__":
    main()
