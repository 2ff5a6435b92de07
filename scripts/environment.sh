# Sourced by the other scripts, from the repository's root. Makes .venv and installs pinned versions into it.

VENV="$PWD/.venv"
MEGATRON_CORE=0.21.0

# once STAMP PYTHON ARGUMENT...: pip install, unless the same was installed from the same pins before.
once() {
    local stamp=$1 python=$2 wanted
    shift 2
    wanted=$({ echo "$PWD $*"; cat pyproject.toml requirements/pins.txt; } | cksum)
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing $*" >&2
        "$python" -m pip install --quiet "$@" || return
        echo "$wanted" > "$stamp"
    fi
}

# install_packages NAME REQUIREMENT...: these, torch and Megatron, in .venv.
install_packages() {
    local name=$1 python
    shift
    if [ ! -x "$VENV/bin/pip" ]; then
        python=${PYTHON:-$(command -v python3.11 || echo python3)}
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "This needs Python 3.11. Install it, or name it: PYTHON=/path/to/python3.11 $0" >&2
            exit 2
        fi
        "$python" -m venv "$VENV"
    fi
    once "$VENV/.installed-$name" "$VENV/bin/python" --constraint requirements/pins.txt packaging psutil pyyaml "$@"
    # The wheel is built for 3.11 but declares 3.12, and its requirements are for GPUs.
    once "$VENV/.installed-megatron" "$VENV/bin/python" --no-deps --ignore-requires-python "megatron-core==$MEGATRON_CORE"
    export PATH="$VENV/bin:$PATH"
}

# install_other_megatron VERSION: beside the installed one, where the tests look for it.
install_other_megatron() {
    local folder=".cache/megatron/$1"
    once "$folder/.installed" "$VENV/bin/python" --no-deps --ignore-requires-python --upgrade --target "$folder" "megatron-core==$1"
}

install_for_tests() {
    install_packages tests --editable ".[dev,s3,hf]" build einops pandas regex scipy six types-PyYAML
    install_other_megatron 0.18.2
}
