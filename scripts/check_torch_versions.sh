#!/usr/bin/env bash
# Runs the suite on each torch version named, then checks that what each one writes loads on all the others:
#   scripts/check_torch_versions.sh lowest 2.11 2.13 2.14.1 newest [-- pytest arguments]
# A version may also be the path of a Python that is ready to use. Other environments are made with uv, as .venv-torch-*.
# `lowest` has the lowest declared version of torch and of every other dependency, and runs the tests that use those.
set -euo pipefail
root="$(cd "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/.." && pwd)"
pythons=()
while [[ $# -gt 0 && "$1" != -- ]]; do
    if [[ -x "$1" ]]; then
        pythons+=("$(realpath --no-symlinks "$1")")
    elif [[ "$1" == lowest ]]; then
        # Made anew, since an install keeps any version that is high enough. Test tools may be of any version.
        uv venv --quiet --clear "$root/.venv-torch-lowest"
        uv pip install --quiet --python "$root/.venv-torch-lowest" --resolution lowest-direct \
            --only-binary :all: --no-binary graphpickle --editable "$root[redis,s3,draw,safetensors]"
        uv pip install --quiet --python "$root/.venv-torch-lowest" pytest pytest-xdist hypothesis expecttest
        pythons+=("$root/.venv-torch-lowest/bin/python")
    else
        [[ "$1" == newest ]] && requirement=(--upgrade torch) || requirement=("torch==$1.*")
        uv venv --quiet --allow-existing "$root/.venv-torch-$1"
        uv pip install --quiet --python "$root/.venv-torch-$1" "${requirement[@]}" --editable "$root[test]"
        pythons+=("$root/.venv-torch-$1/bin/python")
    fi
    shift
done
[[ ${#pythons[@]} -gt 0 ]] || { sed -n '2,5s/^# //p' "${BASH_SOURCE[0]}" >&2; exit 2; }
shift || true

cd "$root"
payloads="$(mktemp -d)"
trap 'rm -rf "$payloads"' EXIT
status=0
for python in "${pythons[@]}"; do
    if [[ "$python" == */.venv-torch-lowest/* ]]; then
        # The other tests, and writing the payloads, need model libraries that would raise those versions.
        "$python" -m pytest --quiet tests/cache/stores tests/format tests/cli "$@" || status=1
    else
        PYTHON="$python" scripts/run_tests.sh --quiet --full "$@" || status=1
        "$python" -m tests.support.exchange write "$payloads" || status=1
    fi
done
for python in "${pythons[@]}"; do
    "$python" -m tests.support.exchange read "$payloads" || status=1
done
exit $status
