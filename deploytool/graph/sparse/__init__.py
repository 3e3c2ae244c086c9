"""The sparse head: thresholding scores first, and running the rest of a head only on the cells that pass."""
