#!/usr/bin/env bash
# Restyle the images that changed in the last week, and checksum each output as it is finished.
#
#     pipeline.sh frames/ generator.pth restyled
set -euo pipefail
src=$1 generator=$2 out=${3%/}

find "$src" -type f -mtime -7 -print0 |
    cyca translate --src "$src" --files-from - --ckpt "$generator" --out "$out" |
    while IFS= read -r path; do sha256sum "$path"; done > "$out.sha256"
