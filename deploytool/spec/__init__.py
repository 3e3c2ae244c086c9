"""What to compute. Frozen, validated values that import no runtime."""
