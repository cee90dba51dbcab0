"""Tests for redacting secrets near terminal escapes, across lines, and in argument lists, URLs and tables."""

import json
import random

import pytest

import compactd
from compactd.history.secrets import REDACTED, redact_json, redact_known_key_formats, redact_secrets
from compactd.record import append_redacted_turns, build_summary
from tests.history.secret_samples import (
    TEXT_ENCODERS,
    TOKEN_TEMPLATES,
    make_random_hex,
    make_random_password,
    make_random_string,
    make_random_word,
    parse_templates,
)
from tests.record.builders import make_tool_round, make_user_message

# In these templates `§` is the secret, `¶` a secret of two lines, `⏎` a line break and `⇥` a tab.
MULTILINE = r'''
secret = """⏎§⏎"""
password = """⏎¶⏎"""⏎port = 1
PRIVATE_KEY="¶"⏎PORT=1
api_key = '¶'
const token = `⏎¶⏎`;
API_TOKEN=$(cat <<'EOF'⏎¶⏎EOF⏎)
password = <<-EOT⏎  §⏎  EOT
read -r -d '' DB_PASSWORD <<EOF⏎§⏎EOF
$password = <<<EOT⏎§⏎EOT;
cat <<EOF | docker login --password-stdin⏎§⏎EOF
cat > token.txt <<EOF⏎§⏎EOF
docker login --password-stdin <<< "§"
password: >-  # rotated⏎  §⏎user: app
- name: API_TOKEN⏎  value: |2⏎    §⏎- name: PORT
deploy --password \⏎    § \⏎    --verbose
mysql \⏎  -u root \⏎  -p§ app
password = \⏎    "§"
api_key = (⏎    "§"⏎)
'''
ARGUMENTS = r"""
aws configure set aws_secret_access_key §
npm config set //r.example/:_authToken §
git config --global github.token §
tool config set db.password "§"
dotnet user-secrets set "Db:Password" "§"
redis-cli CONFIG SET requirepass §
set -gx API_TOKEN §
gh secret set DEPLOY --repo a/b --body §
gh secret set DEPLOY -b "§"
echo § | wrangler secret put DEPLOY
az keyvault secret set --name db --value §
aws ssm put-parameter --name /db/password --type String --value §
kubectl create secret generic db --from-literal=dsn=§
pulumi config set db:dsn § --secret
poetry config http-basic.private bob §
net user bob § /add
imap.login(self.user, "§")
loginAs("bob", "§")
command: [redis-server, --requirepass, §]
rabbitmqctl add_user bob §
smbclient //host/share -U bob%§
tool login -u bob -p §
smtp.login("bob@example.com", "§")
login(user, '§')
client.authenticate(⏎    "bob",⏎    "§",⏎)
HTTPBasicAuth("bob", "§")
new NetworkCredential("bob", "§", "corp")
create_user("bob", "bob@example.com", "§")
DriverManager.getConnection(url, "app", "§");
user.set_password('§')
keyring.set_password("service", "bob", "§")
builder().password("§").build()
bcrypt.hashpw(b"§", salt)
setenv("X_TOKEN", "§", 1);
os.Setenv(⏎  "X_TOKEN",⏎  "§")
monkeypatch.setitem(os.environ, "X_TOKEN", "§")
page.fill("#password", "§")
run(["mysql", "-h", host, "-p§", "app"])
['gh', 'secret', 'set', 'DEPLOY', '--body', '§']
spawn("redis-cli", ["-a", "§", "ping"])
exec.Command("aws", "configure", "set", "aws_session_token", "§")
[⏎  "curl",⏎  "-u",⏎  "bob:§"⏎]
args:⏎  - --password⏎  - §⏎  - --verbose
"""
TABLES = """
id,user,password⏎1,bob,§⏎2,eve,§
password,role⏎§,admin⏎,guest⏎§,owner
"name","API Key","note"⏎"Doe, Jo","§","one⏎two"⏎"Roe","§",""
host;db_password;port⏎db;§;5432
user⇥access_token⇥role⏎bob⇥§⇥admin
user, password⏎bob, §
 id | password | role⏎----+----------+-----⏎  1 | § | admin⏎  2 |  | guest⏎  3 | § | owner⏎(3 rows)
+----+---------+⏎| id | api_key |⏎+----+---------+⏎|  1 | § |⏎|  2 | NULL |⏎+----+---------+
id|password|role⏎1|§|admin
id  password  role⏎--  --------  ----⏎1   §  admin⏎    §  owner
┌────┬──────────┐⏎│ id │ password │⏎├────┼──────────┤⏎│ 1  │ § │⏎└────┴──────────┘
| Service | **Password** |⏎|:--|--:|⏎| db | `§` |⏎⏎| a | bcdefgh |
 password⏎----------⏎ §⏎(1 row)
-[ RECORD 1 ]---⏎id       | 1⏎password | §
user,password⏎bob,§⏎[... 90 lines truncated ...]⏎eve,§
user,password⏎bob,§⏎api_key,email⏎§,eve@example.com
'user','password'⏎'bob','§'
Output: id,password,note⏎1,§⏎2,§,one, two
COPY users (id, password, role) FROM stdin;⏎1⇥§⇥admin⏎2⇥§⇥guest
INSERT INTO users (id, password, born) VALUES (1, '§', now()),⏎  (2, '§', NULL);
"""
# These contexts are ambiguous, so only a random-looking value is redacted.
WEAK_CONTEXTS = """
git clone https://§@git.example/a/b.git
https://§:x-oauth-basic@git.example/a
https://§:@api.example/v1
vault login §
redis://§@cache:6379
AzureKeyCredential("§")
register("X_TOKEN", "§")
NAME    TOKEN⏎ci      §
name,value⏎db_password,§
password⏎§⏎§
"""
NON_SECRETS = '''
ssh://deploy2024@host/repo https://bob@git.example/a https://${TOKEN}@git.example/a
get_secret("production-db") or getToken("storage") or Token("NAME")
login(user, password); login("bob", "$PASSWORD"); signal.connect("clicked", handler)
def login(user, password="", realm="default"): pass
gh pr create --title "Rotate the token" --body "Details"
gh secret set DEPLOY --body "$DEPLOY"
We add token validation and set the password policy.
parser.add_argument("--password", "-p", help="text")
run(["mysql", "--password", password, "app"])
| Field | Type |⏎|---|---|⏎| password | string |⏎| hostname | string |⏎| database | string |
| Secret | Purpose |⏎|---|---|⏎| NPM_TOKEN | Publishing |⏎| deployment | Releases |
| Suite | Pass | Fail |⏎|---|---|---|⏎| unit | 120034 | 0 |
model,input_tokens,token_type⏎small,1200345,bearer
connect(⏎    user, password,⏎    hostname, database,⏎)
import {⏎  Token,⏎  Parser,⏎}
It should pass:```go⏎run(path)⏎```
names = [⏎    "PublicKey",⏎    "ApiToken",⏎    "Ed25519PublicKey",⏎]
token⏎texture⏎rgba8unorm
{"Credentials": (".credentials", "Credentials")}
extract_from_auth(response, "scope")
class Secret:⏎    """A value that is not logged."""
cat > secrets.py <<EOF⏎import os⏎EOF
print("Password: ")⏎name = input()⏎print("")
'''
ESCAPES = [
    *("\x1b[32m", "\x1b[01;31m\x1b[K", "\x1b[38:5:208m", "\x1b[?25l", "\x1b(B\x1b[m", "\x9b1m"),
    *("\x1b]0;title\x07", "\x1b]8;;http://localhost/\x1b\\", r"\033[1m", r"\x1b[0m", r"\e[1m", "^[[1m"),
]


def render_template(template, secret):
    two_lines = secret if secret == REDACTED else f"{secret}\n{secret}"
    return f"# output\n{template}\n\ndone\n".replace("⇥", "\t").replace("¶", two_lines).replace("§", secret)


def collect_outputs(output, query="output"):
    """Return the summary, digest and recalled passages of a conversation with the tool result `output`."""
    messages = [make_user_message("Set it up."), *make_tool_round("configure", {}, output)]
    passages = compactd.recall(messages, query)
    assert passages
    return "\n".join(
        [
            build_summary(messages, 4000),
            append_redacted_turns("", messages, 4000),
            *(passage.text for passage in passages),
        ]
    )


@pytest.mark.parametrize("encoding", TEXT_ENCODERS)
@pytest.mark.parametrize("template", parse_templates(MULTILINE, ARGUMENTS, TABLES, WEAK_CONTEXTS))
def test_redact_secrets_replaces_only_secret(template, encoding):
    rng = random.Random(1)
    encode = TEXT_ENCODERS[encoding]
    expected = encode(render_template(template, REDACTED))
    generators = [make_random_password, make_random_hex]
    if template not in parse_templates(WEAK_CONTEXTS):
        generators.append(make_random_word)
    for generate in generators:
        actual = redact_secrets(encode(render_template(template, generate(rng))))
        # A secret of two lines changes the numbers of the following lines.
        assert actual == expected or ("¶" in template and strip_digits(actual) == strip_digits(expected))
    assert redact_secrets(expected) == expected


def strip_digits(text):
    return "".join(character for character in text if not character.isdigit() and character != " ")


@pytest.mark.parametrize("encoding", TEXT_ENCODERS)
@pytest.mark.parametrize("template", parse_templates(NON_SECRETS))
def test_redact_secrets_preserves_non_secrets(template, encoding):
    text = TEXT_ENCODERS[encoding](render_template(template, ""))
    assert redact_secrets(text) == text


@pytest.mark.parametrize("encoding", TEXT_ENCODERS)
@pytest.mark.parametrize(
    "template",
    [
        "API_TOKEN=§\\\n§",
        "db.password = §\\\n    §",
        'token = "§" +\n    "§"',
        'token = "§" \\\n    "§"',
        'token = (\n    "§"\n    "§"\n)',
        "token: §\n  §",
        "token: |\n  §\n\n    §",
        "secret = '''\n§\n§",
    ],
)
def test_redact_secrets_replaces_all_parts_of_split_value(template, encoding):
    redacted = redact_secrets(TEXT_ENCODERS[encoding](render_template(template, "Zq81kLmn02x")))
    assert "Zq81" not in redacted
    assert redacted.count(REDACTED) == 1


@pytest.mark.parametrize("json_depth", range(3))
@pytest.mark.parametrize("escape", ESCAPES)
def test_redact_secrets_ignores_escapes_at_any_offset(escape, json_depth):
    rng = random.Random(2)
    for template in parse_templates(TOKEN_TEMPLATES, ARGUMENTS, TABLES, "sk-ant-api03-§§"):
        secret = make_random_password(rng)
        text = render_template(template, secret)
        for offset in sorted(rng.sample(range(len(text)), 4), reverse=True):
            text = text[:offset] + escape + text[offset:]
        for _ in range(json_depth):
            text = json.dumps(text, ensure_ascii=False)
        redacted = redact_secrets(text)
        assert secret[:5] not in redacted, text
        assert secret[-5:] not in redacted, text


def test_redact_keys_preserves_surrounding_escapes():
    key = "ghp_" + make_random_string(random.Random(3), 36)
    assert redact_known_key_formats(f"key\x1b[32m{key}\x1b[0m") == f"key\x1b[32m{REDACTED}\x1b[0m"


def test_redact_secrets_replaces_password_in_hyperlink_target():
    link = "\x1b]8;;https://bob:{}@host/\x1b\\open\x1b]8;;\x1b\\"
    assert redact_secrets(link.format("sesame")) == link.format(REDACTED)


def test_redact_json_replaces_secret_in_argv_list():
    command = ["tool", "config", "set", "api_token"]
    assert redact_json([*command, "opensesame"]) == [*command, REDACTED]


@pytest.mark.parametrize(
    "template",
    parse_templates(MULTILINE, ARGUMENTS, TABLES, WEAK_CONTEXTS, "DB_\x1b[31mPASSWORD\x1b[m=\x1b]0;t\x07§"),
)
def test_summary_and_recall_omit_secret(template):
    assert "Zq81" not in collect_outputs(render_template(template, "Zq81kLmn02x"))


def test_summary_and_recall_omit_secret_cells_distant_from_header():
    rows = "".join(f"{index},member{index},sesame{index}\n" for index in range(3000))
    assert "sesame" not in collect_outputs(f"id,user,password\n{rows}", query="member2900")


def test_summary_omits_secret_cells_when_header_is_inside_long_output():
    rows = "".join(f"{index},member{index},sesame{index}\n" for index in range(3000))
    outputs = collect_outputs(
        "Connecting to the database\n" * 3000 + f"id,user,password\n{rows}", "member2900"
    )
    assert "member2999" in outputs
    assert "sesame" not in outputs
