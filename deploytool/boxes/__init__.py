"""Box arithmetic on the host: decoding, the reference suppression and matching."""
