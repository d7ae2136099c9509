#!/usr/bin/env bash
# Runs ./run demo and ./run test on the last commit, in a Debian root that has nothing installed.
# Needs root, buildah and debootstrap.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

make_base
container=$(buildah from --pull-never "$base")
trap 'buildah rm "$container" >/dev/null' EXIT
git clone --quiet --no-hardlinks "$repository" "$(buildah mount "$container")/src"

# Some tests download a model.
settings=(--env=REQUESTS_CA_BUNDLE=/host/ca.crt)
for name in "${!HF_HUB_@}"; do settings+=(--env="$name=${!name}"); done
for command in demo test; do
  check "./run $command" buildah run "${in_root[@]}" "${settings[@]}" --workingdir=/src "$container" -- ./run $command
done
