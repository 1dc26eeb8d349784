"""One package for each task. Nothing above this layer asks which task it has."""
