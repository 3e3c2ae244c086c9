"""Writing the reports of `verify`, `diagnose` and `tune` to files."""

import re
from pathlib import Path

from deploytool.analysis.doubles.results import Diagnosis
from deploytool.analysis.tuning.results import Tuning
from deploytool.drafts import Drafts
from deploytool.errors import InputError
from deploytool.files import PathLike, read_start, require_suffix
from deploytool.ownership import require_replaceable
from deploytool.parity.results import Verdict

# No input has one of these, so a report cannot overwrite an input.
SUFFIXES = {"html": (".html", ".htm"), "junit": (".xml",), "markdown": (".md",)}
STARTS = {
    "html": rb"(?s)<!DOCTYPE html>.*<title>(\w+: )?deploytool (verify|diagnose|tune)",
    "junit": rb'<testsuites name="deploytool verify"',
    "markdown": rb"## (PASS|FAIL): .*\s+- reference: ",
}


def require_report_path(form: str, path: Path) -> None:
    require_suffix(path, f"--{form}", *SUFFIXES[form])
    require_replaceable(
        path, "a report of deploytool's", lambda path: bool(re.match(STARTS[form], read_start(path)))
    )


def save_reports(
    verdict: Verdict | Diagnosis | Tuning,
    *,
    html: PathLike | None = None,
    junit: PathLike | None = None,
    markdown: PathLike | None = None,
) -> None:
    """A page reads the worst images again, to embed them. Only `verify` has the other forms."""
    with Drafts() as drafts:
        for form, path in (("junit", junit), ("markdown", markdown), ("html", html)):
            if path:
                require_report_path(form, Path(path))
                drafts.write(Path(path), _rendered(verdict, form).encode())


def _rendered(result: Verdict | Diagnosis | Tuning, form: str) -> str:
    from deploytool.reports import doubles_page, html, junit, markdown, tuning, verdict_page

    if isinstance(result, Verdict):
        forms = {"html": verdict_page.to_html, "junit": junit.to_junit, "markdown": markdown.to_markdown}
        return forms[form](result)
    if form != "html":
        raise InputError(f"only verify has a {form} report", hint="html")
    if isinstance(result, Tuning):
        return html.render("tuning.html", done=result, words=tuning)
    return doubles_page.to_html(result)
