"""A contest's result as text."""

import os
import re
from pathlib import Path
from typing import Any


def hardware() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'an unknown CPU'}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def spread(summary: dict[str, Any]) -> str:
    return f"({number(summary['least'])} to {number(summary['most'])})"


def lines_of(result: dict[str, Any]) -> list[str]:
    lines = []
    for name, figure in result["figures"].items():
        lines.append(f"  {name:<18}{number(figure['median']):>8} {result['unit']} {spread(figure)}")
    for kind in ("missing", "failed"):
        lines += [f"  {name:<18}{kind}: {why}" for name, why in result[kind].items()]
    for target in result["targets"]:
        ratio = target["ratio"]
        side = "at most" if target["at_most"] else "at least"
        names = " / ".join(filter(None, [target["ours"], target["peer"]]))
        lines.append(
            f"  {'holds ' if target['holds'] else 'MISSED'}  {names} = "
            f"{number(ratio['median'])} {spread(ratio)}; the target is {side} "
            f"{number(target['at_most'] or target['at_least'])}"
        )
    return lines
