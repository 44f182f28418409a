#!/usr/bin/env bash
# Runs the suite on each torch version named, then checks that what each one writes loads on all the others:
#   scripts/check_torch_versions.sh 2.11 2.13 2.14.1 newest [-- pytest arguments]
# A version may also be the path of a Python that is ready to use. Other environments are made with uv, as .venv-torch-*.
set -euo pipefail
root="$(cd "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/.." && pwd)"
pythons=()
while [[ $# -gt 0 && "$1" != -- ]]; do
    if [[ -x "$1" ]]; then
        pythons+=("$(realpath --no-symlinks "$1")")
    else
        [[ "$1" == newest ]] && requirement=(--upgrade torch) || requirement=("torch==$1.*")
        uv venv --quiet --allow-existing "$root/.venv-torch-$1"
        uv pip install --quiet --python "$root/.venv-torch-$1" "${requirement[@]}" --editable "$root[test]"
        pythons+=("$root/.venv-torch-$1/bin/python")
    fi
    shift
done
[[ ${#pythons[@]} -gt 0 ]] || { sed -n '2,4s/^# //p' "${BASH_SOURCE[0]}" >&2; exit 2; }
shift || true

cd "$root"
payloads="$(mktemp -d)"
trap 'rm -rf "$payloads"' EXIT
status=0
for python in "${pythons[@]}"; do
    PYTHON="$python" scripts/run_tests.sh --quiet "$@" || status=1
    "$python" -m tests.support.exchange write "$payloads" || status=1
done
for python in "${pythons[@]}"; do
    "$python" -m tests.support.exchange read "$payloads" || status=1
done
exit $status
