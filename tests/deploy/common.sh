# Shared by the scripts that need a clean Debian root.
# shellcheck shell=bash disable=SC2034

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
base=localhost/shardattn-debootstrap

# Builds in the root share this machine's compiler cache, and trust what its pip trusts.
mkdir -p "${CCACHE_DIR:=$HOME/.cache/ccache}"
in_root=(--isolation=chroot --volume="$CCACHE_DIR:/host/ccache"
  --volume="${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}:/host/ca.crt:ro")

# check CLAIM COMMAND...
check() {
  "${@:2}" || { echo "FAILED: $1" >&2 && exit 1; }
  echo "ok: $1"
}

# import IMAGE [BUILDAH CONFIG ARGUMENT...]: makes an image from the tar archive on standard input.
import() {
  local container
  container=$(buildah from scratch)
  tar -x -C "$(buildah mount "$container")"
  buildah config "${@:2}" "$container"
  buildah commit --quiet --rm "$container" "$1" >/dev/null
}

# Stands in for debian:12-slim, so that no registry is needed.
make_base() {
  buildah inspect --type=image "$base" &>/dev/null && return
  local root
  root=$(mktemp -d)
  chmod 755 "$root"
  debootstrap --variant=minbase bookworm "$root" >/dev/null
  rm "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*_*
  tar -c -C "$root" . | import "$base" --env={CCACHE_DIR=/host/ccache,{PIP_CERT,SSL_CERT_FILE}=/host/ca.crt} \
    --env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    --env=CMAKE_BUILD_PARALLEL_LEVEL="$(nproc)"
  rm -rf "$root"
}
