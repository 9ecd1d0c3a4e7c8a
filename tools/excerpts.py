"""Checks that the manual shows only code that is run.

Each ```cpp block, and each ```python block that uses Stretto, must be lines of one file in
examples/, in their order. They may be indented less, and a comment `...` stands for those left out.
"""

import re
from pathlib import Path
from textwrap import dedent

BLOCK = re.compile(
    r"^( *)```(?:cpp|c\+\+|cxx|cc|python(?=[^`]*(?:stretto\.|engine\.)))\n(.*?)^\1```",
    re.M | re.S | re.I,
)
GAP = re.compile(r"^ *(?://|#) \.\.\.\n", re.M)


def is_excerpt(block: str, source: str) -> bool:
    lines = source.splitlines()
    start = 0
    for part in GAP.split(block):
        wanted = dedent(part).strip("\n")
        count = wanted.count("\n") + 1
        places = range(start, len(lines))
        found = (at for at in places if dedent("\n".join(lines[at : at + count])) == wanted)
        if (place := next(found, None)) is None:
            return False
        start = place + count
    return True


def stray_blocks(root: Path) -> list[str]:
    """A message for each block that is in no example."""
    sources = [
        path.read_text()
        for kind in ("*.[ch]pp", "*.py")
        for path in (root / "examples").rglob(kind)
    ]
    pages = [root / "README.md", *(root / "docs").rglob("*.md"), *(root / "examples").rglob("*.md")]
    faults = []
    for page in sorted(pages):
        text = page.read_text()
        for block in BLOCK.finditer(text):
            if not any(is_excerpt(block[2], source) for source in sources):
                line = text.count("\n", 0, block.start()) + 1
                faults.append(f"{page}:{line}: this code is not an excerpt of a file in examples/")
    return faults
