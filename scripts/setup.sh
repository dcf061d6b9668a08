#!/usr/bin/env bash
# setup.sh demo | setup.sh test TOOLS_FOLDER
# Installs whatever `make demo` or `make test` lacks, and says so first.
set -euo pipefail
extra=$1

sudo=""
[ "$(id -u)" = 0 ] || sudo=sudo

apt_update() { $sudo apt-get update -qq; }

apt_install() {
    echo "Installing the Debian packages: $*"
    apt_update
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
    [ -e /usr/share/vulkan/icd.d/radeon_icd.x86_64.json ] || apt_install mesa-vulkan-drivers
    if [ ! -e "$2/swiftshader/vk_swiftshader_icd.json" ]; then
        echo "Unpacking SwiftShader from Debian's chromium-common into $2"
        apt_update
        download=$(mktemp -d)
        (cd "$download" && apt-get download -qq chromium-common && dpkg -x ./*.deb .)
        mkdir -p "$2/swiftshader"
        cp "$download"/usr/lib/chromium/*vk_swiftshader* "$2/swiftshader"
        rm -r "$download"
    fi
    if ! "$2/bin/naga" --version 2>/dev/null | grep -q '^30\.'; then
        echo "Building naga-cli 30 into $2"
        if ! cargo install -q naga-cli --version '^30' --locked --root "$2"; then
            echo "naga-cli could not be built, so the tests that need it will be skipped" >&2
            [ -z "${CI:-}" ]
        fi
    fi
fi
