"""How often `verify` is wrong: false alarms on honest models, and passes of planted faults."""
