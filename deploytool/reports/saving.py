"""Writing the reports of `verify` to files."""

from pathlib import Path

from deploytool.errors import InputError
from deploytool.files import PathLike, require_writable, write_atomically
from deploytool.parity.results import Verdict

# No input has one of these, so a report cannot overwrite an input.
SUFFIXES = {"html": (".html", ".htm"), "junit": (".xml",), "markdown": (".md",)}


def require_report_path(form: str, path: Path) -> None:
    if path.resolve().suffix.lower() not in SUFFIXES[form]:
        raise InputError(f"'{path}' is no name for --{form}", hint=f"one that ends in {SUFFIXES[form][0]}")
    require_writable(path)


def save_reports(
    verdict: Verdict,
    *,
    html: PathLike | None = None,
    junit: PathLike | None = None,
    markdown: PathLike | None = None,
) -> None:
    """The HTML page reads the worst images again, to embed them."""
    from deploytool.reports.junit import to_junit
    from deploytool.reports.markdown import to_markdown
    from deploytool.reports.page import to_html

    for form, path, render in (
        ("junit", junit, to_junit),
        ("markdown", markdown, to_markdown),
        ("html", html, to_html),
    ):
        if path:
            require_report_path(form, Path(path))
            write_atomically(Path(path), render(verdict).encode())
