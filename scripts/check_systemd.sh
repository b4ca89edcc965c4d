#!/usr/bin/env bash
# Boots systemd in a container of the image that check_image.sh builds, and takes the units through a start, a reload,
# an executor's crash, a scheduler's crash and a stop. Needs root, buildah and systemd-nspawn.
# The argument is a model's folder.
set -euo pipefail
model=$(realpath "$1")
cd "$(dirname "$0")/.."

container=$(buildah from lorakeet)
results=$(mktemp -d)
trap 'buildah rm "$container" > /dev/null; rm -rf "$results"' EXIT
buildah run --network host --user 0 "$container" \
  sh -c 'apt-get update && apt-get install --yes --no-install-recommends systemd procps' > /dev/null 2>&1
root=$(buildah mount "$container")

cp scripts/systemd/*.service scripts/systemd/*.target "$root/etc/systemd/system"
cp -R --dereference "$model" "$root/srv/model"
chmod -R a+rX "$root/srv/model"
mkdir "$root/etc/lorakeet"
sed -e 's|^model = .*|model = "/srv/model"|' -e 's/^# \(api_keys\|http\)/\1/' scripts/systemd/lorakeet.toml \
  > "$root/etc/lorakeet/lorakeet.toml"
cp scripts/systemd/check/scenario.py "$root/root"
cp scripts/systemd/check/scenario.service "$root/etc/systemd/system"

# The container has a network of its own, and powers off when the scenario ends.
timeout 900 systemd-nspawn --quiet --boot --register=no --keep-unit --private-network --console=passive \
  --directory "$root" --machine lorakeet-check --bind "$results:/results" systemd.unit=scenario.service
cat "$results/log"
[ -e "$results/passed" ]
