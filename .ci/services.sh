#!/usr/bin/env bash
# Installs the servers that the tests marked `ci` start: SeaweedFS (S3) and Azurite (Azure).
# It needs micromamba and npm, writes only under .tools/, and skips what is already there.
set -euo pipefail

SEAWEEDFS_VERSION=4.18
AZURITE_VERSION=3.35.0  # The later ones need Node.js 22.

tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
mkdir -p "$tools"

for program in micromamba npm; do
  command -v "$program" >/dev/null || { echo "$0 needs $program on the PATH." >&2; exit 1; }
done

if ! compgen -G "$tools/seaweedfs/conda-meta/seaweedfs-$SEAWEEDFS_VERSION-*.json" >/dev/null; then
  rm -rf "$tools/seaweedfs"
  micromamba create --yes --quiet --prefix "$tools/seaweedfs" --override-channels \
    --channel conda-forge "seaweedfs=$SEAWEEDFS_VERSION"
fi

if ! npm ls --prefix "$tools/azurite" "azurite@$AZURITE_VERSION" >/dev/null 2>&1; then
  npm install --prefix "$tools/azurite" --save-exact --ignore-scripts --no-audit --no-fund \
    --loglevel=error "azurite@$AZURITE_VERSION"
fi
