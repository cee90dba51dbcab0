"""Tests for redacting assigned secrets, known key formats and private keys."""

import random
import time

import pytest

from compactd.history.secrets import (
    REDACTED,
    count_redactions,
    is_secret_name,
    redact_known_key_formats,
    redact_secrets,
)
from tests.history.secret_samples import (
    TEXT_ENCODERS,
    TOKEN_TEMPLATES,
    make_random_hex,
    make_random_password,
    make_random_string,
    make_random_word,
    parse_templates,
)

# `§` is the placeholder for the secret. In these templates, any quoted value is redacted.
QUOTED = r"""
password: "§"
db_password = '§'  # rotated in May
{"user": "app", "password": "§", "port": 5432}
{'clientSecret': '§'}
export DB_PASSWORD="§"
SECRET_KEY = '§'
os.environ['SMTP_PASSWORD'] = '§'
password: str = "§"
const dbPassword: string = "§";
password := "§"
'password' => '§',
define('DB_PASSWORD', '§');
os.getenv("DB_PASSWORD", "§")
process.env.DB_PASSWORD || "§"
source.setPassword("§");
connect(host="db", password="§", port=5432)
<add key="DbPassword" value="§" />
<user name="app" password="§"/>
{"name": "DB_PASSWORD", "value": "§"}
variable "db_password" {⏎  default = "§"⏎}
["--user", "app", "--password", "§"]
deploy --password '§' --verbose
mysql -u root -p'§' app
sshpass -p '§' ssh -p 2222 host
CREATE USER app WITH PASSWORD '§';
ALTER USER 'app'@'%' IDENTIFIED BY '§';
"""
# In these templates, the secret extends to the end of its line or XML element.
UNQUOTED = """
password: §
  POSTGRES_PASSWORD: §⏎  POSTGRES_DB: app
[database]⏎password = §⏎port = 5432
DB_PASS=§
spring.datasource.password=§
- name: DB_PASSWORD⏎  value: §
password: |⏎  §⏎user: app
config/app.yml:12:  password: §
<password>§</password>
<name>db.password</name>⏎<value>§</value>
"""
# In these templates, the name is ambiguous, so only a random-looking value is redacted.
AMBIGUOUS_NAMES = """
Azure API key: §
AZURE_OPENAI_KEY=§
{"auths":{"r.example":{"auth":"§"}}}
curl 'http://localhost/v1?key=§'
https://files.example/c?sv=2022&sig=§
PASSWORD_ADMIN=§
password:⏎  §
The admin password is §, as before.
"""
NON_SECRETS = """
max_tokens=4096, input_tokens: 123456, "next_page_token": "Zq81kLmn02x", eos_token="<|endoftext|>"
TOKEN=$TOKEN PASSWORD=${DB_PASSWORD} SECRET=$(cat /run/secrets/db) API_KEY=%API_KEY%
password: {{ vault_password }}
token: ${{ secrets.GITHUB_TOKEN }}
api_key = "<your key>"
API_KEY=your-api-key-here
password: ********
PASSWORD_FILE=/run/secrets/db
PWD=/home/bob/app
def login(password: str, token: Optional[str] = None): return post(token=token, secret=secrets[10])
password = input("Password: ") or getpass("Again: ")
self.password = password
const token = await getToken();
api_key = os.environ["API_KEY"]
api_key = settings.api_key
API_KEY = read_key(v2)
token = line[start:end]
function f({password:e,strength:t}){return e}
{ password: hashedPassword, apiKey: config.apiKey }
required = ["password", "username"]
password: The password of the account.
"password": "Enter a password"
Invalid password: try again
The password reset flow sends a token to the user.
secretKeyRef:⏎  name: db⏎  key: password
commit 3f2a9c41d07be85f6a1c2d3e4f5061728394a5b6, id 123e4567-e89b-12d3-a456-426614174000
cache_key = "3f2a9c41d07be85f6a1c2d3e4f506172"
--- PASS: TestLogin (0.00s)
mkdir -p build && docker run -p 8080:80 -u 1000:1000 app
mysql -u root -p app
psql --password --host db
task-0123456789abcdefghij0123 sk-learn-is-a-library-name http://a:80/x@y git@example.com:a/b.git
postgres://app:${DB_PASSWORD}@db/main
"""


def make_symbol_password(rng):
    return (
        make_random_password(rng)[:5]
        + "".join(rng.sample("!@#$%^&*()+=~?", 3))
        + make_random_password(rng)[:5]
    )


def make_passphrase(rng):
    return " ".join(make_random_word(rng) for _ in range(3))


@pytest.mark.parametrize("encoding", TEXT_ENCODERS)
@pytest.mark.parametrize(
    ("template_groups", "make_secret"),
    [
        ((QUOTED, UNQUOTED, TOKEN_TEMPLATES, AMBIGUOUS_NAMES), make_random_password),
        ((QUOTED, UNQUOTED, TOKEN_TEMPLATES, AMBIGUOUS_NAMES), make_random_hex),
        ((QUOTED, UNQUOTED, TOKEN_TEMPLATES), make_random_word),
        ((QUOTED, UNQUOTED), make_symbol_password),
        ((QUOTED, UNQUOTED), make_passphrase),
    ],
)
def test_redact_secrets_replaces_complete_secret_only(template_groups, make_secret, encoding):
    rng = random.Random(1)
    encode = TEXT_ENCODERS[encoding]
    for template in parse_templates(*template_groups) * 3:
        text = f"# settings\n{template}\ndone\n"
        expected = encode(text.replace("§", REDACTED))
        assert redact_secrets(encode(text.replace("§", make_secret(rng)))) == expected
        assert redact_secrets(expected) == expected


@pytest.mark.parametrize("encoding", TEXT_ENCODERS)
def test_redact_secrets_preserves_code_references_and_ids(encoding):
    for template in parse_templates(NON_SECRETS):
        text = TEXT_ENCODERS[encoding](f"# settings\n{template}\ndone\n")
        assert redact_secrets(text) == text


def test_redact_secrets_replaces_and_counts_all_secrets_in_mixed_file():
    rng = random.Random(2)
    for _ in range(100):
        text = "\n\n".join(
            rng.sample(parse_templates(QUOTED, UNQUOTED, TOKEN_TEMPLATES, AMBIGUOUS_NAMES, NON_SECRETS), 8)
        )
        secret = make_random_password(rng)
        redacted = redact_secrets(rng.choice(list(TEXT_ENCODERS.values()))(text.replace("§", secret)))
        assert secret not in redacted
        assert count_redactions(redacted) == text.count("§")
        assert redact_secrets(redacted) == redacted


@pytest.mark.parametrize("prefix", ["sk-ant-api03-", "sk_live_", "ghp_", "glpat-", "xoxb-", "AIza", "hf_"])
def test_redact_keys_replaces_only_known_formats(prefix):
    key = prefix + make_random_string(random.Random(3), 40)
    assert (
        redact_known_key_formats(f"Bad key {key}. password: hunter2")
        == f"Bad key {REDACTED}. password: hunter2"
    )


@pytest.mark.parametrize("encoding", TEXT_ENCODERS)
@pytest.mark.parametrize("footer", ["-----END PRIVATE KEY-----\n", ""])
def test_redact_secrets_replaces_complete_or_truncated_private_key(encoding, footer):
    lines = [make_random_string(random.Random(seed), 64) for seed in range(3)]
    redacted = redact_secrets(
        TEXT_ENCODERS[encoding]("\n".join(["key: |", "  -----BEGIN PRIVATE KEY-----", *lines, footer]))
    )
    assert not any(line[:8] in redacted or line[-8:] in redacted for line in lines)
    assert redact_secrets(redacted) == redacted


@pytest.mark.parametrize("template", ["token=§ next", 'password: "§"', "mysql -p§ app", "<secret>§</secret>"])
def test_redact_secrets_replaces_long_secret_completely(template):
    secret = make_random_string(random.Random(4), 3000)
    assert redact_secrets(template.replace("§", secret)) == template.replace("§", REDACTED)


def test_is_secret_name_classifies_field_names():
    secret_names = [
        "password",
        "DB_PASS",
        "clientSecret",
        "x-api-key",
        "APIKey",
        "access_token",
        "SECRET_KEY_BASE",
    ]
    non_secret_names = [
        "max_tokens",
        "key",
        "bypass",
        "nextPageToken",
        "password_file",
        "author",
        "token_type",
        "PWD",
    ]
    assert [name for name in secret_names + non_secret_names if is_secret_name(name)] == secret_names


@pytest.mark.parametrize(
    "fragment",
    [
        "password=",
        "token=a(",
        'secret="${',
        "key ",
        "a://b:",
        "eyJ",
        "sk-",
        "mysql -p",
        " ",
        "\\",
        "pass:\n - a\n",
    ],
)
def test_redact_secrets_runs_in_linear_time(fragment):
    def measure_cpu_seconds(size):
        text = "kind: Secret\ndata: -----BEGIN PRIVATE KEY----- password: " + fragment * (
            size // len(fragment)
        )
        start = time.process_time()
        redact_secrets(text)
        return time.process_time() - start

    assert measure_cpu_seconds(40_000) < 25 * measure_cpu_seconds(4_000) + 0.05
