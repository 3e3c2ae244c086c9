"""One module per target: how a suppression is lowered to operators."""
