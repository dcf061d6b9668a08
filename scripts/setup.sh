#!/usr/bin/env bash
# setup.sh demo | setup.sh test TOOLS_FOLDER
# Installs whatever `make demo` or `make test` lacks, and says so first.
set -euo pipefail
extra=$1

apt_install() {
    echo "Installing the Debian packages: $*"
    local sudo=""
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

has_driver() { .venv/bin/wgvk info >/dev/null 2>&1; }

if [ ! -x .venv/bin/uv ]; then
    echo "Creating a virtual environment in .venv"
    python3 -c "import ensurepip" 2>/dev/null || apt_install python3-venv
    python3 -m venv .venv
    .venv/bin/pip install -q uv
fi

if [ ! ".venv/.has-$extra" -nt pyproject.toml ]; then
    echo "Installing wgvk and its '$extra' dependencies into .venv"
    .venv/bin/uv pip install -q --python .venv --editable ".[$extra]"
    touch ".venv/.has-$extra"
fi

# A driver may be there with only the loader missing.
has_driver || apt_install libvulkan1
has_driver || apt_install mesa-vulkan-drivers

if [ "$extra" = test ]; then
    command -v glslangValidator >/dev/null || apt_install glslang-tools
    [ -e /usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json ] ||
        apt_install vulkan-validationlayers
    if ! "$2/bin/naga" --version 2>/dev/null | grep -q '^30\.'; then
        echo "Building naga-cli 30 into $2"
        if ! cargo install -q naga-cli --version '^30' --locked --root "$2"; then
            echo "naga-cli could not be built, so the tests that need it will be skipped" >&2
            [ -z "${CI:-}" ]
        fi
    fi
fi
