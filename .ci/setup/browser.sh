# Installs Chromium for the inspector's browser tests, which find it on PATH.
if ! command -v chromium >/dev/null; then
    browser_apt=(env DEBIAN_FRONTEND=noninteractive apt-get --quiet --yes)
    [ "$(id -u)" = 0 ] || browser_apt=(sudo "${browser_apt[@]}")
    "${browser_apt[@]}" update
    "${browser_apt[@]}" install --no-install-recommends chromium fonts-dejavu-core
fi
export TEST_BROWSER=1
