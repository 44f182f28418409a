#!/usr/bin/env bash
# Runs the tests, from any folder. Arguments go to pytest, which also takes:
#   --require cuda|npu   fail if that device is absent, instead of skipping its tests
#   --sweep              also run the long sweeps
# PYTHON=... chooses the interpreter.
set -euo pipefail
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/environment.sh"
use_environment test pytest xdist hypothesis transformers expecttest

# A path is looked for in the caller's folder first, and then in the repository.
arguments=()
for argument in "$@"; do
    if [[ "$argument" != -* && "${argument%%::*}" == *[./]* && -e "${argument%%::*}" ]]; then
        argument="$(realpath "${argument%%::*}")${argument#"${argument%%::*}"}"
    fi
    arguments+=("$argument")
done
python="$(command -v "$python")"
[[ "$python" == /* ]] || python="$PWD/$python"
cd "$root"
"$python" -m tests.support.devices
exec "$python" -m pytest ${arguments[@]+"${arguments[@]}"}
