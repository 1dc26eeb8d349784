"""Use an exported generator with onnxruntime and Pillow alone.

python run_onnx.py generator.onnx in.png out.png
"""

import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model, source, target = sys.argv[1:]
session = onnxruntime.InferenceSession(model)
metadata = session.get_modelmeta().custom_metadata_map

# Scaling, padding and cropping are inside the graph, so the pixels go in as they are.
image = ImageOps.exif_transpose(Image.open(source)).convert("RGB" if metadata["channel_order"] == "RGB" else "L")
result = session.run(None, {"image": np.atleast_3d(image)[None]})[0][0]
Image.fromarray(result[..., 0] if result.shape[2] == 1 else result).save(target)
