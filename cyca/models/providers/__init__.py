"""One file for each library of networks. Each is a `Provider`."""
