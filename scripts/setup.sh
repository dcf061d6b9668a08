#!/usr/bin/env bash
# setup.sh TOOLS_FOLDER STEP...
# Installs whatever a target of the Makefile lacks, and says so first. A step is a `set_up_` below.
set -euo pipefail
tools=$1
shift

sudo=""
[ "$(id -u)" = 0 ] || sudo=sudo
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

apt_update() { $sudo apt-get update -qq; }

apt_install() {
    echo "Installing the Debian packages: $*"
    apt_update
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# Unpacks packages into $scratch, without installing them. The arguments are apt-get's.
apt_unpack() (
    cd "$scratch"
    apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$@"
    for package in *.deb; do dpkg -x "$package" . && rm "$package"; done
)

conda_create() {
    if ! command -v micromamba >/dev/null; then
        echo "This target needs micromamba on the PATH, to install from conda-forge" >&2
        exit 1
    fi
    micromamba create -q -y --override-channels -c conda-forge -p "$@"
}

has_driver() { .venv/bin/wgvk info >/dev/null 2>&1; }

# .venv with one of wgvk's extras, and a Vulkan driver.
install_wgvk() {
    if [ ! -x .venv/bin/uv ]; then
        echo "Creating a virtual environment in .venv"
        python3 -c "import ensurepip" 2>/dev/null || apt_install python3-venv
        python3 -m venv .venv
        .venv/bin/pip install -q uv
    fi
    if [ ! ".venv/.has-$1" -nt pyproject.toml ]; then
        echo "Installing wgvk and its '$1' dependencies into .venv"
        .venv/bin/uv pip install -q --python .venv --editable ".[$1]"
        touch ".venv/.has-$1"
    fi
    # A driver may be there with only the loader missing.
    has_driver || apt_install libvulkan1
    has_driver || apt_install mesa-vulkan-drivers
}

set_up_demo() { install_wgvk demo; }

set_up_test() {
    install_wgvk test
    command -v glslangValidator >/dev/null || apt_install glslang-tools
    [ -e /usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json ] ||
        apt_install vulkan-validationlayers
    if ! "$tools/bin/naga" --version 2>/dev/null | grep -q '^30\.'; then
        echo "Building naga-cli 30 into $tools"
        if ! cargo install -q naga-cli --version '^30' --locked --root "$tools"; then
            echo "naga-cli could not be built, so the tests that need it will be skipped" >&2
            [ -z "${CI:-}" ]
        fi
    fi
}

set_up_swiftshader() {
    [ ! -e "$tools/swiftshader/vk_swiftshader_icd.json" ] || return 0
    echo "Unpacking SwiftShader from Debian's chromium-common into $tools"
    apt_update
    apt_unpack chromium-common
    mkdir -p "$tools/swiftshader"
    cp "$scratch"/usr/lib/chromium/*vk_swiftshader* "$tools/swiftshader"
}

# Debian 12's own RADV allows RDNA 3 half of its registers, so there it comes from the backports.
set_up_radv() {
    [ ! -e "$tools/radv/radeon_icd.json" ] || return 0
    apt_install mesa-vulkan-drivers # for the libraries that it needs
    echo "Unpacking Mesa's RADV into $tools"
    local archive packages=(mesa-vulkan-drivers libdrm2 libdrm-amdgpu1) options=()
    archive=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Codename: bookworm')
    if [ -n "$archive" ]; then
        mkdir -p "$scratch/lists/partial"
        echo "deb ${archive%%$'\n'*} bookworm-backports main" >"$scratch/sources.list"
        options=(-o Dir::Etc::SourceList="$scratch/sources.list" -o Dir::Etc::SourceParts=-)
        options+=(-o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch")
        apt-get update -qq -o APT::Sandbox::User="$(id -un)" "${options[@]}"
        packages=("${packages[@]/%//bookworm-backports}")
    fi
    apt_unpack "${options[@]}" "${packages[@]}"
    mkdir -p "$tools/radv"
    cp -P "$scratch"/usr/lib/*/{libvulkan_radeon.so,libdrm*} "$tools/radv"
    sed 's|"[^"]*/libvulkan|"libvulkan|' "$scratch"/usr/share/vulkan/icd.d/radeon_icd*.json \
        >"$tools/radv/radeon_icd.json"
}

set_up_mesa() {
    [ ! -e "$tools/mesa/lib/libvulkan_lvp.so" ] || return 0
    echo "Installing conda-forge's lavapipe into $tools"
    conda_create "$tools/mesa" mesa-lavapipe
}

set_up_windows() {
    local python=$tools/windows
    [ ! "$python/.is-set-up" -nt pyproject.toml ] || return 0
    hash wine xvfb-run xauth x86_64-w64-mingw32-gcc 2>/dev/null ||
        apt_install wine wine64 xvfb xauth gcc-mingw-w64-x86-64-win32
    echo "Installing Python and wgvk's dependencies for Windows into $tools"
    rm -rf "$python"
    conda_create "$python" --platform win-64 "python=$(cat .python-version)"
    .venv/bin/uv pip install -q --python .venv --python-platform windows \
        --target "$python/Lib/site-packages" -r pyproject.toml hypothesis pytest
    # Wine 8 lacks a function that this optional module calls, and a library that Rust imports.
    rm "$python/DLLs/_wmi.pyd"
    x86_64-w64-mingw32-gcc -shared -o "$python/bcryptprimitives.dll" -x c - -ladvapi32 <<'C'
#include <windows.h>
BOOLEAN WINAPI SystemFunction036(PVOID, ULONG);
BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) { return SystemFunction036(data, size); }
C
    touch "$python/.is-set-up"
}

for step in "$@"; do "set_up_$step"; done
