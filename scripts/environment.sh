# Sourced by the other scripts, from the repository's root. Makes .venv and installs pinned versions into it.

VENV="$PWD/.venv"
MEGATRON_CORE=0.21.0
MINIO_SERVER=2025.01.20

# stage NAME COMMAND...: run it, and say how long it took.
stage() {
    local name=$1 start=$SECONDS
    shift
    "$@"
    echo "TIME: $name took $((SECONDS - start)) s" >&2
}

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

# Apart from the other packages: transformers and peft import DeepSpeed if they find it, and verl has a `tests`.
install_trainers() {
    once "$VENV/.installed-trainers" "$VENV/bin/python" --no-deps --upgrade --target "$VENV/trainers" \
        $(grep -v '^#' requirements/trainers.txt)
}

# A real S3 server for the tests, which run on moto's alone without it.
install_minio() {
    if [ -x .cache/minio/bin/minio ] || command -v minio > /dev/null; then
        return
    elif command -v micromamba > /dev/null; then
        echo "Installing MinIO in .cache/minio" >&2
        micromamba create --quiet --yes --prefix "$PWD/.cache/minio" --channel conda-forge "minio-server=$MINIO_SERVER"
    else
        echo "NOT RUN: the S3 tests on MinIO, for lack of minio or micromamba." >&2
    fi
}

install_for_tests() {
    install_packages tests --editable ".[dev,s3,hf]" build einops pandas regex scipy six types-PyYAML
    install_other_megatron 0.18.2
    install_minio
    install_trainers
    # Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile these again.
    python -m compileall -q layerzero_ckpt optim_state patches benchmarks examples tests/rigs
}

# Exports the four source folders of the Ascend stack, or says which are missing and fails.
find_ascend_sources() {
    local sources=${ASCEND_SOURCES:-$HOME/ascend} folder status=0
    export MINDSPEED=${MINDSPEED:-$sources/MindSpeed}
    export MINDSPEED_MM=${MINDSPEED_MM:-$sources/MindSpeed-MM}
    export MINDSPEED_LLM=${MINDSPEED_LLM:-$sources/MindSpeed-LLM}
    export MEGATRON=${MEGATRON:-$sources/Megatron-LM}
    for folder in "$MINDSPEED" "$MINDSPEED_MM" "$MINDSPEED_LLM" "$MEGATRON"; do
        if [ ! -d "$folder" ]; then
            echo "There is no source folder $folder. docs/versions.md says what belongs there." >&2
            status=1
        fi
    done
    return $status
}

# Python 3.10, torch 2.7.1 and what both programs import, in .cache/ascend and first on PATH.
install_ascend_stack() {
    local home wanted
    mkdir -p .cache
    home="$(cd .cache && pwd -P)/ascend"
    wanted=$(cat requirements/ascend*.txt | cksum)
    if [ "$(cat "$home/.installed" 2>/dev/null)" != "$wanted" ]; then
        if ! command -v micromamba > /dev/null; then
            echo "This needs micromamba, which installs Python 3.10 and torch 2.7.1 for the CPU." >&2
            exit 2
        fi
        echo "Installing the Ascend stack in $home" >&2
        rm -rf "$home"
        micromamba create --quiet --yes --no-pyc --prefix "$home/python" --channel conda-forge \
            --file requirements/ascend-conda.txt
        local install=("$home/python/bin/python" -m pip install --quiet --no-deps --no-compile)
        "${install[@]}" --requirement requirements/ascend.txt
        "${install[@]}" --requirement requirements/ascend-llm.txt --target "$home/llm"
        echo "$wanted" > "$home/.installed"
    fi
    export PATH="$home/python/bin:$PATH" MINDSPEED_LLM_PACKAGES="$home/llm" PYTHONPYCACHEPREFIX="$home/bytecode"
    unset PYTHONDONTWRITEBYTECODE
}
