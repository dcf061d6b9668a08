#!/usr/bin/env bash
# wine_python.sh TOOLS_FOLDER ARGUMENT...
# Runs the Windows build of Python that `setup.sh windows` installs, on this checkout.
set -euo pipefail
tools=$1
shift

export WINEPREFIX=$tools/wine WINEDEBUG=-all
# NumPy needs Microsoft's C library. The other three would open a dialog, and wait.
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winedbg.exe="
export PYTHONPATH=Z:$PWD PYTHONPYCACHEPREFIX=C:/pycache
unset CI # in which the tests insist on naga-cli

# Wine's Vulkan needs a display, and Python cannot start there with a file for its output.
xvfb-run -a wine "$tools/windows/python.exe" "$@" </dev/null 2>&1 | cat
