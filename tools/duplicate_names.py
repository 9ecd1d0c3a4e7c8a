"""Finds what two files define under one name, in breach of C++'s one-definition rule.

The linker keeps one copy of such a class's inline members, or of such an inline function, and says
nothing. So the other class runs code that was compiled for another layout.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations
from pathlib import Path

# Everything is linked with these.
PRODUCT = ("stretto", "apps", "python")
NOT_CODE = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | R"(\w*)\(.*?\)\1" | "(?:\\.|[^"\\\n])*" | '(?:\\\w+|\\.|[^'\\\n])'
    | ^[ \t]*\#(?:\\\n|[^\n])* | \[\[[^\n]*?\]\]""",
    re.M | re.S | re.X,
)
TEMPLATE = r"(?:template ?<.*> ?(?:requires .* )?)?"
NAMESPACE = re.compile(r"(?:inline )?namespace ?([\w: ]*)|extern")
TYPE = re.compile(
    TEMPLATE + r"(?:class|struct|union|enum(?: class| struct)?) (?:alignas\(.*?\) )?"
    r"(\w+(?:::\w+)*)(?: final)?(?: ?:(?!:).*)?"
)
INLINE_FUNCTION = re.compile(r"(?:inline|constexpr) [^=(]*?(\w+)\((.*)\)[^=()]*")
INLINE_VARIABLE = re.compile(r"inline [^=(]*?(\w+)(?: ?=.*)?")
PARAMETER_NAME = re.compile(r"(?<=[\w>&*]) \w+(?: = [^,]*)?(?=,|$)")


def name_in(head: str, has_body: bool) -> str | None:
    """What a declaration defines, given its text up to its brace or semicolon."""
    if has_body and (found := TYPE.fullmatch(head)):
        return found[1]
    if has_body and (found := INLINE_FUNCTION.fullmatch(head)):
        return f"{found[1]}({PARAMETER_NAME.sub('', found[2])})"
    return found[1] if (found := INLINE_VARIABLE.fullmatch(head)) else None


def definitions(source: str) -> Iterator[tuple[str, int]]:
    """The full name and line of each type, inline function and inline variable that is linked."""
    code = NOT_CODE.sub(lambda found: "\n" * found[0].count("\n"), source)
    # For each open brace, the prefix of the names in it, or None if other files cannot share them.
    scopes: list[str | None] = [""]
    for statement in re.finditer(r"([^{};]*)([{};])", code):
        head, mark = " ".join(statement[1].split()), statement[2]
        prefix, inner = scopes[-1], None
        if mark == "}":
            scopes = scopes[:-1] or [""]
            continue
        if prefix is not None and (space := NAMESPACE.fullmatch(head)):
            if space[1] != "":
                # Layers see each other's names through their inline namespaces, so these clash too.
                name = re.sub(r"::inline \w+", "", space[1] or "")
                inner = f"{prefix}{name}::" if name else prefix
        elif prefix is not None and (defined := name_in(head, mark == "{")):
            yield prefix + defined, code.count("\n", 0, statement.end()) + 1
        if mark == "{":
            scopes.append(inner)


def may_be_linked(one: Path, other: Path) -> bool:
    """Each example and benchmark is a program of its own, but tests share their helpers."""
    tops = {one.parts[0], other.parts[0]}
    return one != other and (tops == {"tests"} or not tops.isdisjoint(PRODUCT))


def duplicate_names(root: Path, files: Iterable[Path]) -> list[str]:
    places: dict[str, list[tuple[Path, int]]] = defaultdict(list)
    for path in files:
        for name, line in definitions(path.read_text()):
            places[name].append((path.relative_to(root), line))
    return [
        f"{second}:{second_line}: {name} is also defined at {first}:{first_line}; rename one, "
        "or put it in an unnamed namespace"
        for name, found in places.items()
        for (first, first_line), (second, second_line) in combinations(found, 2)
        if may_be_linked(first, second)
    ]
