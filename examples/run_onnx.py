"""Use an exported file with onnxruntime and Pillow alone.

python run_onnx.py generator.onnx in.png out.png
python run_onnx.py segmenter.onnx in.png mask.png
python run_onnx.py classifier.onnx in.png
"""

import json
import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing it sends a report

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
metadata = session.get_modelmeta().custom_metadata_map

image = ImageOps.exif_transpose(Image.open(sys.argv[2]))
colour, deep = metadata["channel_order"] == "RGB", not metadata["values"].startswith("uint8")
if deep != image.mode.startswith("I") or (deep and colour):
    sys.exit(f"The model needs {metadata['values']}. Pillow gives 8-bit images, and 16-bit ones only in grey.")
pixels = np.atleast_3d(image if deep else image.convert("RGB" if colour else "L"))

# Scaling, resizing and padding are inside the graph, so the pixels go in as they are.
dtype = metadata["values"].partition(",")[0]
result = session.run(None, {"image": pixels[None].astype(dtype)})[0][0]
if metadata["kind"] == "generator":
    result = result.astype(np.uint16 if deep else np.uint8)

if metadata["kind"] == "classifier":
    print(json.loads(metadata["classes"])[result.argmax()], result.max(), sep="\t")
else:
    Image.fromarray(result[..., 0] if result.shape[2:] == (1,) else result).save(sys.argv[3])
