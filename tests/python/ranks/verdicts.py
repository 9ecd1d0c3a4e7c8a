"""Hooks by which a rank learns which cases to leave out, and says how the others went."""

import gc
import json
import os
from pathlib import Path

FOLDER = Path(os.environ["STRETTO_TEST_FOLDER"])
RANK = os.environ["RANK"]
failures = []


def note(**fields):
    """All ranks append to one file, each line in one write, so it shows who failed first."""
    with (FOLDER / "verdicts.jsonl").open("ab", buffering=0) as file:
        file.write(f"{json.dumps(fields | {'rank': RANK})}\n".encode())


def pytest_collection_modifyitems(items):
    left_out = set(json.loads((FOLDER / "left-out.json").read_text()))
    items[:] = [x for x in items if not {x.nodeid, x.nodeid.partition("[")[0]} & left_out]


def pytest_collection_finish(session):
    # Or every full collection would walk through all that PyTorch and transformers have imported.
    gc.freeze()
    if not session.testsfailed:
        note(cases=[item.nodeid for item in session.items])


def pytest_runtest_logreport(report):
    if not report.passed:
        failures.append(report.nodeid)
        note(case=report.nodeid, failure=f"On rank {RANK}:\n{report.longreprtext}")
    elif report.when == "teardown" and report.nodeid not in failures:
        note(case=report.nodeid, failure=None)
