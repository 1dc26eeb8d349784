"""Images and the folders that hold them."""
