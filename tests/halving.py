"""Keeps the usual run short."""

import os
from collections import Counter


def pytest_collection_modifyitems(config, items):
    """Of a `halved` test, the cases with an even number of bits in their place, which thins every axis."""
    places, left_out = Counter(), set()
    for item in () if os.environ.get("DEPLOYTOOL_TEST_ALL") else items:
        if item.get_closest_marker("halved"):
            left_out |= {item} if places[item.function].bit_count() % 2 else set()
            places[item.function] += 1
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
