"""How long work reports on itself."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # steps done, steps in all
