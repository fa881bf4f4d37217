"""Writes diff results as JUnit XML, which CI services show test by test."""

from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from ascforge.codegen.outcome import Outcome, Status, printable


def format_junit(outcomes: Sequence[Outcome]) -> bytes:
    counts = Counter(outcome.status for outcome in outcomes)
    totals = {
        "tests": str(len(outcomes)),
        "failures": str(counts[Status.FAILED]),
        "errors": str(counts[Status.REFUSED] + counts[Status.CRASHED]),
        "time": f"{sum(outcome.seconds for outcome in outcomes):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", {"name": "ascforge diff", **totals})
    suite.extend([_case(outcome) for outcome in outcomes])
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"


def _case(outcome: Outcome) -> ElementTree.Element:
    names = {"classname": printable(outcome.model), "name": printable(outcome.case)}
    case = ElementTree.Element("testcase", names, time=f"{outcome.seconds:.3f}")
    if outcome.status is Status.PASSED:
        body = ElementTree.SubElement(case, "system-out")
    else:
        tag = "failure" if outcome.status is Status.FAILED else "error"
        body = ElementTree.SubElement(case, tag, message=printable(outcome.message).partition("\n")[0])
    body.text = printable(outcome.details())
    return case
