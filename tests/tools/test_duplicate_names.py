"""The check for breaches of the one-definition rule."""

import pytest
from duplicate_names import duplicate_names


@pytest.fixture
def clashes(tmp_path):
    def clashes(one, other, folder="stretto"):
        files = {tmp_path / "stretto/one.hpp": one, tmp_path / folder / "other.cpp": other}
        for path, text in files.items():
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"#include <map>\nnamespace stretto::detail {{\n{text}\n}}\n")
        return duplicate_names(tmp_path, files)

    return clashes


def test_it_names_both_places(clashes):
    (fault,) = clashes("class Chart {};", "\nstruct Chart {\n  int rows;\n};")
    assert fault.startswith(
        "stretto/other.cpp:4: stretto::detail::Chart is also defined at stretto/one.hpp:3"
    )


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("class [[nodiscard]] A final : public B<int> {};", "enum class A : int { x };"),
        ("template <class T = B<int>>\nstruct A {};", "union A {};"),
        ("struct A {};", "}\nnamespace stretto {\nnamespace detail {\nstruct A {};\n}"),
        ("struct A {};", 'namespace {\nchar c = \'{\'; // {\nauto s = R"({")";\n}\nstruct A {};'),
        ("inline int f(int x) { return x; }", "constexpr int f(int y) { return -y; }"),
        ("inline int most = 1;", "inline constexpr int most{2};"),
    ],
)
def test_what_the_linker_would_merge(clashes, one, other):
    assert len(clashes(one, other)) == len(clashes(one, other, "tests")) == 1


@pytest.mark.parametrize(
    "other",
    [
        "struct A;",
        "namespace {\nstruct A {};\n}",
        "namespace inner {\nstruct A {};\n}",
        "struct B {\n  struct A {};\n};",
        "void g() {\n  struct A {};\n}",
        "template <>\nstruct A<int> {};",
        "// struct A {};",
        "inline int f(double x) { return 0; }",
    ],
)
def test_what_it_keeps_apart(clashes, other):
    assert clashes("struct A {};\ninline int f(int x) { return x; }", other) == []
