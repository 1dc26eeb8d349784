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

# Scaling, resizing and padding are inside the graph, so the pixels go in as they are.
image = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB" if metadata["channel_order"] == "RGB" else "L")
result = session.run(None, {"image": np.atleast_3d(image)[None]})[0][0]

if metadata["kind"] == "classifier":
    print(json.loads(metadata["classes"])[result.argmax()], result.max(), sep="\t")
else:
    Image.fromarray(result[..., 0] if result.shape[2:] == (1,) else result).save(sys.argv[3])
