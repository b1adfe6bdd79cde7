"""zoo's verdict with default options. This is the only file here that uses zoo."""

import zoo


def verdict(model, candidate, **options):
    try:
        report = zoo.validate_model(model, candidate=candidate, device="cpu", **options)
    except zoo.ZooError as error:
        return {"passed": False, "summary": f"refused: {error}"}
    return {"passed": report.passed, "summary": report.summary}
