"""Running trained networks: fast paths, tiling, the streaming pipeline and ONNX."""
