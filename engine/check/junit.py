"""Checks as a JUnit report, for CI."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from ...kernels.errors import printable
from ..io.files import replacing
from .findings import Check
from .report import Report, Verdict

_TAGS = {Verdict.FAIL: "failure", Verdict.INCONCLUSIVE: "error", Verdict.SKIPPED: "skipped"}
"""An inconclusive check is an error, and not skipped, so that CI does not take it for a pass."""


def save_junit(path: Path, title: str, checks: Sequence[Check], error: str = "") -> None:
    """A run that was cut short by `error`, or checked nothing, gets a case that says so."""
    if problem := error or ("" if checks else "nothing was checked"):
        checks = [*checks, Check("run", title, Report(Verdict.INCONCLUSIVE, (), problem))]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=printable(title), tests=str(len(checks)))
    for check in checks:
        name = f"{check.name} (fast)" if check.fast else check.name
        case = ElementTree.SubElement(
            suite, "testcase", classname=printable(check.type), name=printable(name)
        )
        if tag := _TAGS.get(check.verdict):
            broken = [f"{contract.name}: {contract.problem}" for contract in check.broken]
            details = [*map(str, check.report.inputs), *broken]
            message = check.report.cause or check.report.reason
            # XML cannot hold control characters, even as references.
            result = ElementTree.SubElement(case, tag, message=printable(message))
            result.text = "\n".join(map(printable, "\n".join(details).split("\n")))
        if check.warnings:
            lines = (printable(str(contract)) for contract in check.warnings)
            ElementTree.SubElement(case, "system-out").text = "\n".join(lines)
    for attribute, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    with replacing(path) as file:
        ElementTree.ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)
