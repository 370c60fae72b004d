#!/bin/sh
# Installs whatever `make test-jaeger` lacks: Jaeger and Prometheus into .tools/, Chromium system-wide.
set -eu
cd "$(dirname "$0")/../.."
PATH="$PWD/.tools/jaeger/bin:$PWD/.tools/promtool/usr/bin:$PATH"

has() { command -v "$1" >/dev/null 2>&1; }
fail() { echo "make test-jaeger: $*" >&2; exit 1; }

# Whether Debian's packages can be had. Their list is fetched once at most.
can_use_apt() {
    has apt-get && [ "$(id -u)" = 0 ] || return 1
    [ -n "${listed:-}" ] || apt-get update -qq || return 1
    listed=1
}

if ! has jaeger-all-in-one; then
    has micromamba || fail "Jaeger is missing. Put a jaeger-all-in-one (Jaeger 1.x) on PATH," \
        "or install micromamba, with which this script takes it from conda-forge."
    micromamba create --yes --quiet --prefix "$PWD/.tools/jaeger" \
        --override-channels --channel conda-forge jaeger-all-in-one
fi

if ! has chromium && ! has chromium-browser && ! has google-chrome; then
    can_use_apt || fail "Chromium is missing. Install it (on Debian: sudo apt-get install chromium)."
    DEBIAN_FRONTEND=noninteractive apt-get install --yes -qq --no-install-recommends \
        chromium fonts-liberation >/dev/null
fi

# Unpacked and not installed, since Debian's package would start a Prometheus server.
if ! has prometheus && can_use_apt; then
    mkdir -p .tools/promtool
    cd .tools/promtool
    apt-get download -qq prometheus 2>/dev/null ||
        fail "Prometheus is missing, and Debian's package could not be downloaded."
    apt-get download -qq promtool 2>/dev/null || true  # older releases have it in the first
    for package in ./*.deb; do dpkg-deb --extract "$package" .; done
    rm ./*.deb
fi
