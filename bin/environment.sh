# Sourced by the scripts beside it. `prepare EXTRAS` makes .venv, and installs the project into it
# the first time and whenever its dependencies or its version have changed. PYTHON chooses the interpreter.

root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv

find_python() {
    for name in ${PYTHON:-python3 python3.12 python3.11}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    echo "inkmill needs Python 3.11 or later. Install one, or name it in PYTHON." >&2
    return 1
}

prepare() {
    wanted=$(cd "$root" && cat pyproject.toml requirements.lock client/version.py | cksum)
    stamp=$venv/installed$1
    if [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ]; then
        return
    fi
    if [ ! -x "$venv/bin/pip" ]; then
        python=$(find_python)
        "$python" -m venv "$venv"
    fi
    echo "Installing inkmill into $venv. The first time, torch makes this a few minutes." >&2
    "$venv/bin/python" -m pip install --quiet --constraint "$root/requirements.lock" --editable "$root$1" >&2
    echo "$wanted" | tee "$stamp" >"$venv/installed"
}
