"""The verdict as Markdown, for the summary page of a CI job."""

import re
from collections.abc import Iterator

from deploytool.errors import printable
from deploytool.parity.results import Verdict
from deploytool.reports import summary

# Code spans for what could become a link or a mention. Entities, which nothing reinterprets, for markup.
RISKY = re.compile(r"(?P<link>[^\s`|]*(?:://|www\.|@)[^\s`|]*)|[\\`*_\[\]<>|&~#$!\n]")


def to_markdown(verdict: Verdict) -> str:
    return "\n\n".join(_blocks(verdict)) + "\n"


def _blocks(verdict: Verdict) -> Iterator[str]:
    yield f"## {_text(summary.headline(verdict))}"
    yield _list(summary.setup(verdict))
    for comparison in verdict.comparisons:
        outcome = "Passed" if comparison.passed else "Failed"
        yield f"### {outcome}: {_text(summary.describe_run(comparison.candidate))}"
        if problems := list(summary.problems(comparison)):
            yield "\n".join(
                f"- **{_text(problem)}**" + (f"\n  - try: {_text(hint)}" if hint else "")
                for problem, hint in problems
            )
        for table in (*summary.tables(comparison), *summary.worst_images(comparison)):
            rows = [
                map(_text, table.headers),
                ["---"] * len(table.headers),
                *(map(_text, row) for row in table.rows),
            ]
            yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
        yield _list(list(summary.details(comparison)))


def _list(facts: list[tuple[str, str]]) -> str:
    return "\n".join(f"- {label}: {_text(value)}" for label, value in facts)


def _text(value: object) -> str:
    return RISKY.sub(
        lambda found: f"`{found[0]}`" if found["link"] else f"&#{ord(found[0])};", printable(str(value))
    )
