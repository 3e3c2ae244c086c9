"""`diagnose`: why one object gets two boxes."""
