"""JUnit XML: a suite for each job, and a case for each check."""

from typing import Any
from xml.etree import ElementTree as xml

from zoo.escaping import printable
from zoo.validate.core.report import GAPS, PASSED, show


def render(summary: dict[str, Any]) -> str:
    root = xml.Element("testsuites", name="zoo")
    for result in summary["results"]:
        name = " ".join(result[key] for key in ("model", "device", "precision", "executor"))
        suite = xml.SubElement(root, "testsuite", name=name, time=str(result["seconds"]))
        for check in result["checks"]:
            case = xml.SubElement(suite, "testcase", classname=name, name=f"{check['stage']} {check['name']}")
            if check["status"] in GAPS:
                xml.SubElement(case, "skipped", message=check["reason"])
            elif check["status"] != PASSED:
                xml.SubElement(
                    case, "failure", message=describe(check)
                ).text = f"{result['summary']}\n{result['command']}"
        shown = {check["reason"] for check in result["checks"] if check["status"] in GAPS}
        for entry in (entry for entry in result.get("unchecked", ()) if entry["why"] not in shown):
            case = xml.SubElement(suite, "testcase", classname=name, name=f"{entry['kind']}: {entry['what']}")
            xml.SubElement(case, "skipped", message=entry["why"])
        if not result["passed"] and suite.find("testcase/failure") is None:
            case = xml.SubElement(suite, "testcase", classname=name, name="run")
            xml.SubElement(case, "error" if result["error"] else "failure", message=result["summary"]).text = result[
                "command"
            ]
    if summary["unfinished"]:
        case = xml.SubElement(
            xml.SubElement(root, "testsuite", name="sweep"), "testcase", classname="sweep", name="finished"
        )
        xml.SubElement(case, "error", message=f"{summary['unfinished']} jobs have not finished")
    for group in (root, *root):
        for total, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
            group.set(total, str(len(group.findall(f".//{tag}"))))
    xml.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{printable(xml.tostring(root, "unicode"))}\n'


def describe(check: dict[str, Any]) -> str:
    unit = check["unit"]
    figures = "" if check["error"] is None else f"{show(check['error'], unit)}, limit {show(check['limit'], unit)}"
    return ": ".join(filter(None, ("allowed" * check["allowed"], check["tensor"], figures, check["reason"])))
