"""Making the files that get shipped."""
