"""Running trained models over folders: the streaming pipeline, predictors and ONNX."""
