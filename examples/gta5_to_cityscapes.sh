#!/usr/bin/env bash
# From the two data sets as downloaded to an ONNX segmenter. Further options go to `cyca adapt`.
#
#     gta5_to_cityscapes.sh gta5/ cityscapes/ work/ --time 4h
#
# gta5/ holds images/ and labels/. cityscapes/ holds leftImg8bit/ and gtFine/.
set -euo pipefail
gta5=$1 cityscapes=$2 work=${3%/}
shift 3

# adapt takes the images of the train split and never opens their masks. eval takes the val split.
cyca adapt --src "$gta5" --tgt "$cityscapes" --out "$work/streets.safetensors" "$@"
cyca export --ckpt "$work/streets.safetensors" --out "$work/streets.onnx" --overwrite
cyca eval --ckpt "$work/streets.onnx" --src "$cityscapes" --json > "$work/scores.json"
