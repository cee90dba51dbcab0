# Starts PostgreSQL on an unused loopback port, with a data directory that is deleted on exit.
find_postgres_bin() {
    local initdb
    for initdb in /usr/lib/postgresql/*/bin/initdb "$CI_CACHE/postgres/bin/initdb"; do
        [ -x "$initdb" ] && dirname "$initdb" && return
    done
    return 1
}
if ! find_postgres_bin >/dev/null; then
    if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends postgresql >/dev/null
    else
        micromamba create --yes --quiet --prefix "$CI_CACHE/postgres" --channel conda-forge postgresql
    fi
fi
postgres_bin="$(find_postgres_bin)"
postgres_data="$(mktemp -d /tmp/compactd-postgres.XXXXXX)"
postgres_port="$(python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')"

# PostgreSQL cannot run as root.
[ "$(id -u)" != 0 ] || chown nobody "$postgres_data"
run_as_postgres_owner() (
    cd "$postgres_data"
    if [ "$(id -u)" = 0 ]; then setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups "$@"; else "$@"; fi
)

register_cleanup 'run_as_postgres_owner "$postgres_bin/pg_ctl" stop --silent --mode immediate --pgdata db; rm -rf "$postgres_data"'
run_as_postgres_owner "$postgres_bin/initdb" --pgdata db --username compactd --auth trust --encoding UTF8 \
    --no-locale --no-sync >/dev/null
run_as_postgres_owner "$postgres_bin/pg_ctl" start --silent --wait --pgdata db --log log \
    --options "-h 127.0.0.1 -p $postgres_port -k $postgres_data"
export TEST_POSTGRES_URL="postgresql://compactd@127.0.0.1:$postgres_port/postgres"
