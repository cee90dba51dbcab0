"""Sample facts in several writing systems, their search queries, and conversation builders."""

import os

from tests.formats import logs

FACTS_BY_QUERY = {
    "which port does staging use?": "Staging listens on port 6543, production on 5432.",
    "deploying policies": "The policy is that we never deployed on Fridays.",
    "ERR_CONN_4471": "It failed with err_conn_4471 twice.",
    "billing/export.py": "The bug is in src/billing/export.py, near the top.",
    "회의실 예약": "내일 회의실을 오후 세 시로 예약했습니다.",
    "집은": "우리 집이 부산에 있어요.",
    "猫の名前": "うちの猫はタマといいます。",
    "データベース 移行": "来週ﾃﾞｰﾀﾍﾞｰｽを移行する予定です。",
    "postgres": "本番環境はPostgreSQLを使います。",
    "数据备份": "每天凌晨三点做数据的备份。",
    "договора": "Мы подписали договор в пятницу.",
    "CAFÉ": "Meet at the cafe\u0301 by the station.",
    "cat": "The cat sleeps upstairs.",
}
DISTRACTORS = [
    "We concatenate the category lists.",
    "내일 날씨가 좋습니다.",
    "今日の天気は晴れの予定です。",
    "Which one does it use?",
]


def make_user_messages(*texts):
    return [{"role": "user", "content": text} for text in texts]


def make_tool_round(call_id, output, name="run", **arguments):
    call = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
    result = {"type": "tool_result", "tool_use_id": call_id, "content": output}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def make_filler_messages(count):
    return make_user_messages(*(f"Remark {number} is about the weather." for number in range(count)))


AGENT_DIRECTORY_ENV_VARS = (
    "CLAUDE_CONFIG_DIR",
    "CODEX_HOME",
    "PI_CODING_AGENT_DIR",
    "PI_CODING_AGENT_SESSION_DIR",
)


def write_records(path, records, time=None):
    """Write `records` to `path` as JSON Lines. `time` sets the file's modification time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(logs.encode_jsonl(records), encoding="utf-8")
    if time:
        os.utime(path, (time, time))
    return path
