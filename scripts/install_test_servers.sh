#!/usr/bin/env bash
# Installs redis-server and SeaweedFS (an S3-compatible server) from conda-forge, for the cache's tests.
# Usage: PATH="$PATH:$(scripts/install_test_servers.sh [FOLDER])". Prints the folder that holds the programs.
set -euo pipefail

prefix="${1:-${XDG_CACHE_HOME:-$HOME/.cache}/graphpickle-test-servers}"

if [[ ! -x "$prefix/bin/redis-server" || ! -x "$prefix/bin/weed" ]]; then
    if ! command -v micromamba > /dev/null; then
        echo "micromamba is needed to install the test servers: https://mamba.readthedocs.io" >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
        redis-server seaweedfs >&2
fi
echo "$(cd "$prefix" && pwd)/bin"
