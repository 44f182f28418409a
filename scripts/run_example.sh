#!/usr/bin/env bash
# Installs what is missing, then saves and reloads a pretrained model. Arguments go to examples/save_and_reload.py.
set -euo pipefail
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/environment.sh"
use_environment example transformers
PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec "$python" "$root/examples/save_and_reload.py" "$@"
