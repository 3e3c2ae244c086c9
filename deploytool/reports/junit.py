"""The verdict as JUnit XML: a suite for each candidate, and a case for each kind of check."""

from collections.abc import Iterator
from xml.etree import ElementTree

from deploytool.errors import printable
from deploytool.parity.results import Comparison, Verdict
from deploytool.reports import summary

# Any other finding is about the boxes.
CASE_OF = {
    "nms-missing": "settings",
    "contract-differs": "settings",
    "graph-differs": "settings",
    "limit-broken": "settings",
    "head-differs": "settings",
    "names-differ": "settings",
    "blank-image": "blank probe",
    "batch-dependent": "batch probe",
    "paths-differ": "paths probe",
    "mostly-duplicates": "settings",
    "size-dependent": "sizes probe",
    "crowd-differs": "crowd probe",
    "raw-outputs-differ": "heads probe",
    "ap-drop": "average precision",
    "labels-mismatch": "average precision",
}


def to_junit(verdict: Verdict) -> str:
    root = ElementTree.Element("testsuites", name="deploytool verify")
    for comparison in verdict.comparisons:
        name = printable(comparison.candidate.model)
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        suite.extend(_cases(comparison, name))
        lines = [
            *summary.setup(verdict),
            ("candidate", summary.describe_run(comparison.candidate)),
            *summary.details(comparison),
        ]
        ElementTree.SubElement(suite, "system-out").text = printable("\n".join(map(": ".join, lines)))
    for part in (root, *root):
        for total, tag in (
            ("tests", "testcase"),
            ("failures", "failure"),
            ("errors", "error"),
            ("skipped", "skipped"),
        ):
            part.set(total, str(len(list(part.iter(tag)))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=False) + "\n"


def _cases(comparison: Comparison, suite: str) -> Iterator[ElementTree.Element]:
    probes = {f"{probe.name} probe": probe for probe in comparison.probes}
    for name in ("settings", "boxes", *probes, *(["average precision"] if comparison.accuracy else [])):
        case = ElementTree.Element("testcase", classname=suite, name=name)
        findings = [each for each in comparison.findings if CASE_OF.get(each.code, "boxes") == name]
        # A probe that only shows the fault of the boxes again has no finding of its own.
        failed = (
            probes[name].status == "failed"
            if name in probes
            else name == "boxes" and comparison.counts.differing_images
        )
        if failed and not findings:
            findings = list(comparison.findings)
        if findings:
            failure = ElementTree.SubElement(
                case, "failure", type=findings[0].code, message=printable(findings[0].message)
            )
            lines = (
                problem + (f"\n  try: {hint}" if hint else "")
                for problem, hint in summary.problems(comparison)
            )
            failure.text = printable("\n".join(lines))
        elif name in probes and probes[name].status != "passed":
            ElementTree.SubElement(case, "skipped", message=printable(probes[name].detail))
        yield case
