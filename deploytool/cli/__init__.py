"""One thin click module per command. Heavy modules load inside the command that needs them."""
