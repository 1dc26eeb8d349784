"""Models as Hugging Face keeps them: a folder with a config.json beside the weights. Each library has a `Form`."""
