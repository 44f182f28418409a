# Sourced by the other scripts. `use_environment EXTRAS MODULES...` sets $python to an interpreter that has graphpickle's
# dependencies and these modules: $PYTHON, the active environment, or else .venv, which it makes and fills.

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

has_modules() {
    "$1" -c 'import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))' \
        torch msgpack zstandard xxhash numpy platformdirs filelock rich "${@:2}" 2>/dev/null
}

use_environment() {
    if [[ -n "${PYTHON:-}" ]] && ! has_modules "$PYTHON" "${@:2}"; then
        echo "PYTHON=$PYTHON lacks packages. Run: $PYTHON -m pip install -e '$root[$1]'" >&2
        return 1
    fi
    for python in "${PYTHON:-python3}" "$root/.venv/bin/python"; do
        if has_modules "$python" "${@:2}"; then return; fi
    done
    echo "Installing what is missing into $root/.venv. That can take minutes." >&2
    "$python" -m pip --version >/dev/null 2>&1 || python3 -m venv --clear "$root/.venv"
    "$python" -m pip install --quiet --editable "$root[$1]"
}
