"""The work of `stretto tokenize`, which runs this with the user's Python.

Arguments: the model's folder, the file to write, and a descriptor from which to read the names of
the text files, each ended by a NUL. Memory stays bounded, however long a text is.
"""

from __future__ import annotations

import array
import importlib
import itertools
import json
import os
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

PIECE_CHARS = 1 << 16
PIECES_AT_ONCE = 32
HEADER_BYTES = 128
# No usual tokenizer joins a word to the space after it.
UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.S)
ANY_TEXT = "a"
JSON_LINES = (".jsonl", ".ndjson")


class BadInput(Exception):
    pass


def load_tokenizer(model: Path) -> Any:
    package = "tokenizers" if (model / "tokenizer.json").exists() else "transformers"
    try:
        library = importlib.import_module(package)
    except ImportError as error:
        raise BadInput(f"{error}: run `{sys.executable} -m pip install {package}`") from None
    try:
        if package == "tokenizers":
            text = (model / "tokenizer.json").read_text(encoding="utf-8-sig")
            tokenizer = library.Tokenizer.from_str(text)
        else:
            options = {"local_files_only": True, "trust_remote_code": False}
            tokenizer = library.AutoTokenizer.from_pretrained(model, **options).backend_tokenizer
    except Exception as error:  # Both packages raise plain ones.
        raise BadInput(f"{model}: its tokenizer cannot be loaded: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def separator_of(model: Path) -> list[int]:
    config = model / "config.json"
    settings = json.loads("".join(read_text(str(config)))) if config.exists() else {}
    ends = settings.get("eos_token_id")
    return [ends] if isinstance(ends, int) else list(ends or [])[:1]


def read_text(path: str) -> Iterator[str]:
    """Without its byte order mark, and with every line ended by a newline alone."""
    lines = 1
    # Bytes that are not UTF-8 are let through as surrogates, only to find their line.
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        while text := (
            file.readline() if path.lower().endswith(JSON_LINES) else file.read(PIECE_CHARS)
        ):
            if bad := re.search("[\0\udc80-\udcff]", text):
                line = lines + text.count("\n", 0, bad.start())
                raise BadInput(
                    f"{path}:{line}: byte {ord(bad[0]) & 0xFF:#04x} is not UTF-8 text; "
                    "save the file as UTF-8, not UTF-16 or Latin-1"
                )
            lines += text.count("\n")
            yield text


def documents_of(path: str) -> Iterator[Iterable[str]]:
    if not path.lower().endswith(JSON_LINES):
        yield read_text(path)
        return
    for number, line in enumerate(read_text(path), 1):
        if line.isspace():
            continue
        try:
            text = json.loads(line)["text"].encode().decode()
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BadInput(f'{path}:{number}: is not a JSON object with a "text"') from None
        yield [text[at : at + PIECE_CHARS] for at in range(0, len(text), PIECE_CHARS)]


def pieces_of(document: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each piece with the letter before it, lest a tokenizer take it for the start of a text."""
    before = held = ""
    for text in document:
        if held:
            words = UP_TO_LAST_WORD.match(held)
            cut = words.end() if words else held.rfind("\n") + 1 or len(held)
            yield before, held[:cut]
            before, held = held[cut - 1], held[cut:]
        held += text
    if held:
        yield before, held


def tokens_of(paths: list[str], tokenizer: Any, separator: list[int]) -> Iterator[list[int]]:
    def encode(texts: list[str]) -> list[list[int]]:
        return [each.ids for each in tokenizer.encode_batch(texts, add_special_tokens=False)]

    framed = tokenizer.encode(ANY_TEXT)
    own = [index for index, added in enumerate(framed.special_tokens_mask) if not added]
    opening, closing = (framed.ids[: own[0]], framed.ids[own[-1] + 1 :]) if own else ([], [])
    between = (closing or separator) + opening

    documents = (document for path in paths for document in documents_of(path))
    pieces = (piece for document in documents for piece in pieces_of(document))
    is_first = True
    while batch := list(itertools.islice(pieces, PIECES_AT_ONCE)):
        leads = encode([before for before, _ in batch])
        wholes = encode([before + text for before, text in batch])
        for index, (before, text) in enumerate(batch):
            lead, whole = leads[index], wholes[index]
            if not before:
                yield opening if is_first else between
            is_first = False
            yield whole[len(lead) :] if whole[: len(lead)] == lead else encode([text])[0]
    if is_first:
        raise BadInput(f"{paths[0]}: holds no text")
    yield closing


def write_npy(path: Path, rows: Iterable[list[int]], vocabulary: int) -> int:
    code, dtype = ("H", "<u2") if vocabulary <= 1 << 16 else ("I", "<u4")
    count = 0
    with open(path, "wb") as file:
        file.seek(HEADER_BYTES)
        for row in rows:
            array.array(code, row).tofile(file)
            count += len(row)
        opening = b"\x93NUMPY\x01\x00" + (HEADER_BYTES - 10).to_bytes(2, "little")
        fields = repr({"descr": dtype, "fortran_order": False, "shape": (count,)}).encode()
        file.seek(0)
        file.write((opening + fields).ljust(HEADER_BYTES - 1) + b"\n")
    return count


def main() -> int:
    model, out = Path(sys.argv[1]), Path(sys.argv[2])
    with open(int(sys.argv[3]), "rb") as names:
        paths = [os.fsdecode(name) for name in names.read().split(b"\0")[:-1]]
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    partial = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        tokenizer, separator = load_tokenizer(model), separator_of(model)
        out.parent.mkdir(parents=True, exist_ok=True)
        vocabulary = max(tokenizer.get_vocab().values(), default=0) + 1
        rows = tokens_of(paths, tokenizer, [each for each in separator if 0 <= each < vocabulary])
        count = write_npy(partial, rows, vocabulary)
        partial.rename(out)
    except (BadInput, OSError, json.JSONDecodeError) as error:
        print(f"stretto: {error}", file=sys.stderr)
        return 1 if isinstance(error, OSError) else 2
    finally:
        if os.path.exists(partial):
            partial.unlink()
    sys.stdout.buffer.write(os.fsencode(f"wrote {count:,} tokens to {out}\n"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
