#!/usr/bin/env bash
# toolchain.sh FOLDER: installs GCC 16 and CMake 4.4 there, for a distribution that has older ones.
# A shell uses them after `source FOLDER/environment`.
set -euo pipefail

tools=$(dirname "$0")
folder=$(realpath -m "$1")

python3 -m venv "$folder/python"
"$folder/python/bin/pip" install -q --disable-pip-version-check --no-compile -r "$tools/toolchain-requirements.txt"
"$folder/python/bin/python" "$tools/toolchain.py" "$folder/gcc" gxx_impl_linux-64=16

mkdir -p "$folder/bin"
ln -sf ../python/bin/{cmake,ctest} "$folder/bin"
# conda-forge's GCC comes with a glibc of its own, but the distribution's libraries need the distribution's.
printf '#!/bin/sh\nexec %q --sysroot=/ "$@"\n' "$folder/gcc/bin/x86_64-conda-linux-gnu-g++" >"$folder/bin/g++-16"
chmod +x "$folder/bin/g++-16"
# shellcheck disable=SC2016
printf 'export PATH=%q:$PATH CXX=g++-16\n' "$folder/bin" >"$folder/environment"
