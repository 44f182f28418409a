#!/usr/bin/env bash
# Runs the tests, from any folder. Arguments go to pytest, which also takes:
#   --full               also run the tests marked slow, as CI does; so does naming a file, or a marker with -m
#   --require cuda|npu   fail if that device is absent, instead of skipping its tests
#   --require extras     fail if an optional package or server is absent, instead of skipping its tests
#   --sweep              like --full, and also run the long sweeps
# It uses the machine's cores, up to 8; -n 0 runs in one process. PYTHON=... chooses the interpreter.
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
# One thread to a worker: the tensors are small, and the workers fill the cores.
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
# xdist would start the files with the fewest tests last. Those are the slowest, so one worker would end late.
exec "$python" -m pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile --no-loadscope-reorder \
    ${arguments[@]+"${arguments[@]}"}
