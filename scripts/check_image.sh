#!/usr/bin/env bash
# Builds the image `lorakeet` on a Debian base that is made here, and runs the demo in it as a pod would:
# as its own user, on a read-only root. Needs root, debootstrap and buildah.
# Any arguments go to `buildah build` and `buildah from`, such as a --volume with a package mirror's settings.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! buildah inspect --type image lorakeet-base > /dev/null 2>&1; then
  base=$(buildah from scratch)
  debootstrap --variant=minbase bookworm "$(buildah mount "$base")" > /dev/null
  buildah commit --quiet --rm "$base" lorakeet-base
fi
buildah build --layers --network host --build-arg BASE=lorakeet-base --file scripts/Dockerfile --tag lorakeet "$@" .

work=$(mktemp -d)
container=$(buildah from "$@" lorakeet)
trap 'buildah rm "$container" > /dev/null; rm -rf "$work"' EXIT
install -d -o 10001 "$work/tmp" "$work/home"
hub_settings=()
for name in $(compgen -e HF_HUB_) $(compgen -e SSL_CERT_FILE); do
  hub_settings+=(--env "$name=${!name}")
done
# buildah has no flag for a read-only root, so the container remounts its own before it gives up its rights.
demo='mount -o remount,bind,ro / && setpriv --reuid=10001 --regid=10001 --clear-groups --no-new-privs lorakeet demo'
buildah run --network host --user 0 --cap-add CAP_SYS_ADMIN --env COLUMNS=160 "${hub_settings[@]}" \
  --volume "$work/tmp:/tmp" --volume "$work/home:/var/cache/lorakeet" "$container" sh -c "$demo" | tee "$work/demo.txt"
grep -q 'which returns 7006652' "$work/demo.txt"
if grep -qi 'reference kernels' "$work/demo.txt"; then
  echo "The image has no native kernels." >&2
  exit 1
fi
