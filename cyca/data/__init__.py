"""Finding a dataset's images and labels, decoding them in batches, and transforming them."""
