import gzip
import shutil

import numpy as np
import pytest
from example_support import attempt, epochs, idx_bytes, run, striped_images, write_idx

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
# The last step of each has one sample, so all ranks but one lack it.
TRAINING, TEST = 601, 101


def make_folder(folder, suffix=""):
    for prefix, count in [("train", TRAINING), ("t10k", TEST)]:
        images, labels = striped_images(count, seed=count)
        write_idx(folder / f"{prefix}-images-idx3-ubyte{suffix}", images)
        write_idx(folder / f"{prefix}-labels-idx1-ubyte{suffix}", labels)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("mnist"))


@pytest.fixture(scope="module")
def one_rank(folder):
    return epochs(run("mnist", 1, folder))


def test_it_learns_and_counts_each_test_image_once(one_rank):
    (first_loss, _, _), _, (last_loss, right, seen) = one_rank
    assert last_loss < first_loss / 2
    assert seen == TEST
    assert right > 0.9 * TEST


@pytest.mark.parametrize("ranks, mode", [(2, "ddp"), (3, "zero1"), (2, "zero2"), (3, "fsdp")])
def test_any_layout_gives_the_losses_of_one_rank(folder, one_rank, ranks, mode):
    found = epochs(run("mnist", ranks, folder, mode, 2))
    np.testing.assert_allclose(found, one_rank[:2], rtol=0, atol=1e-4)


def test_gzipped_files_give_the_same(tmp_path, one_rank):
    assert epochs(run("mnist", 1, make_folder(tmp_path, ".gz"), "fsdp", 1)) == one_rank[:1]


def wrong_checksum(content):
    packed = bytearray(gzip.compress(content))
    packed[-8] ^= 1
    return packed


DAMAGE = {
    "missing": (IMAGES, None, "cannot be opened"),
    "cut": (IMAGES, lambda content: content[:-1], "cut short"),
    "long": (LABELS, lambda content: content + b"\0", "longer than its header"),
    "huge count": (IMAGES, lambda content: content[:4] + b"\xff" * 4 + content[8:], "cut short"),
    "text": (IMAGES, lambda _: b"<html>Not found</html>", "not an IDX file"),
    "other size": (IMAGES, lambda _: idx_bytes(np.zeros((3, 32, 32))), "items of [28, 28]"),
    "cut gzip": (IMAGES, lambda content: gzip.compress(content)[:-4], "damaged"),
    "checksum": (LABELS, wrong_checksum, "damaged"),
    "label": (LABELS, lambda content: content[:-1] + b"\x0a", "a label from 0 to 9"),
    "few labels": (LABELS, lambda _: idx_bytes(np.zeros(5)), f"each of {TRAINING} images"),
}


@pytest.mark.parametrize("name, damage, words", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_named(folder, tmp_path, name, damage, words):
    path = shutil.copytree(folder, tmp_path / "copy") / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    result = attempt("mnist", 1, path.parent)
    assert result.returncode == 2
    assert str(path) in result.stderr
    assert words in result.stderr


@pytest.mark.parametrize(
    "arguments, words",
    [(["zero9"], '"zero9" is not ddp'), (["ddp", "2x"], '"2x" is not'), ([1, 2, 3], "usage: ")],
)
def test_a_bad_argument_is_named(folder, arguments, words):
    result = attempt("mnist", 1, folder, *arguments)
    assert result.returncode == 2
    assert words in result.stderr
