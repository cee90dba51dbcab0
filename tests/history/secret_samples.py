"""Templates and random values for the secret redaction tests."""

import json
import string

# In these templates, `§` is the placeholder for a secret without whitespace.
TOKEN_TEMPLATES = """
password: § # rotated in May
ENV DB_PASSWORD §
ENV APP_SECRET=§ PORT=80
PGPASSWORD=§ psql -h db
docker run -e MYSQL_ROOT_PASSWORD=§ mysql:8
docker login -u bob --password § r.example
docker login -u bob -p § r.example
mysqldump -u root -p§ app
redis-cli -h cache -a § ping
curl -u admin:§ http://localhost/v1
curl -H 'x-api-key: §' http://localhost/v1
curl -H "Authorization: Bearer §" http://localhost/v1
Authorization: Basic §
psql 'host=db user=app password=§'
Server=db;User Id=app;Password=§;Encrypt=true
postgres://app:§@10.0.0.1:5432/main
app:§@tcp(db:3306)/main
https://example.com/?access_token=§&page=2
machine example.com login bob password §
machine example.com⏎  login bob⏎  password §
//registry.example/:_authToken=§
db:5432:main:app:§
requirepass §
password: ${DB_PASSWORD:-§}
api_key: `§`
GITHUB_TOKEN=§
SECRET_KEY_BASE=§
- **Password:** §
api_keys: ["§"]
パスワード: §
echo § | docker login --password-stdin
get(url, auth=("bob", "§"))
user: bob, password: §, role: admin
api_keys:⏎  - §⏎port: 80
kind: Secret⏎data:⏎  anything: §⏎type: Opaque
"""
TEXT_ENCODERS = {
    "plain": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "numbered": lambda text: "".join(
        f"{number:6}\t{line}\n" for number, line in enumerate(text.splitlines(), 9)
    ),
    "arrows": lambda text: "".join(
        f"{number:6}→{line}\n" for number, line in enumerate(text.splitlines(), 9)
    ),
    "json": lambda text: json.dumps({"output": text}, ensure_ascii=False),
    "json twice": lambda text: json.dumps(json.dumps([text], ensure_ascii=False), ensure_ascii=False),
}


def parse_templates(*tables):
    """Return one template per line of `tables`, with each `⏎` replaced by a newline."""
    return [line.replace("⏎", "\n") for table in tables for line in table.strip("\n").split("\n")]


def make_random_string(rng, length, alphabet=string.ascii_letters + string.digits):
    return "".join(rng.choices(alphabet, k=length))


def make_random_password(rng):
    return "".join(
        make_random_string(rng, 3, string.ascii_letters) + make_random_string(rng, 1, string.digits)
        for _ in range(3)
    )


def make_random_hex(rng):
    return make_random_string(rng, 32, "0123456789abcdef")


def make_random_word(rng):
    return make_random_string(rng, 12, string.ascii_lowercase)
