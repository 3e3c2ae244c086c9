"""Whether two runs give the same boxes, up to rounding. Both `export` and `verify` judge with this."""
