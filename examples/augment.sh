#!/usr/bin/env bash
# With no target images: write three hard samples of each image, and train on those and the originals.
# Any other trainer can take the last command's place. Further options go to both commands.
#
#     augment.sh photos/ work/ --arch resnet18
set -euo pipefail
src=$1 work=${2%/}
shift 2

cyca augment --src "$src" --out "$work/samples" --copies 3 "$@" > /dev/null
cyca train model --src "$src" --src "$work/samples" --recipe plain --out "$work/model.safetensors" "$@"
