#!/usr/bin/env bash
# Builds the programs, with these CMake arguments, and leaves in /out what the runtime image needs.
set -euo pipefail

programs=(shardattn-server shardattn-load shardattn-ctl)

# shellcheck source=/dev/null
source /opt/toolchain/environment
export CCACHE_BASEDIR=$PWD
cmake -S . -B build -G Ninja -DSHARDATTN_TESTS=OFF -DCMAKE_{CXX,CUDA}_COMPILER_LAUNCHER=ccache \
  -Wno-unused-cli "$@"
cmake --build build --target "${programs[@]}"
install -D --strip -t /out/bin "${programs[@]/#/build/bin/}"
install -D --strip -t /out/lib /opt/toolchain/gcc/lib/{libstdc++.so.6,libgcc_s.so.1}
install -t /out deploy/image/install-packages.sh
rm -r build

# Debian's libraries come as packages rather than copies, so that scanners see their versions. dpkg knows some of
# them under /lib and some under /usr/lib.
ldd /out/bin/* | awk '$2 == "=>" && $3 ~ "^(/usr)?/lib/" { sub("^(/usr)?", "*", $3); print $3 }' | sort -u |
  xargs dpkg-query --search | cut -d: -f1 | sort -u >/out/packages
