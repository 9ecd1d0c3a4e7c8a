"""Runs examples on real ranks, and makes IDX files for them."""

import gzip
import re
import struct
import subprocess

import numpy as np
from conftest import built


def command(name, ranks, *arguments):
    launch = ["run", "-n", ranks, "--threads", 1, "--heartbeat-timeout", 120, "--"]
    return [
        str(word) for word in [built("bin/stretto"), *launch, built(f"examples/{name}"), *arguments]
    ]


def attempt(name, ranks, *arguments):
    words = command(name, ranks, *arguments)
    return subprocess.run(words, capture_output=True, text=True, timeout=600, check=False)


def run(name, ranks, *arguments):
    result = attempt(name, ranks, *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def epochs(output):
    """For each epoch that was printed: the loss, the number right, and the number seen."""
    lines = re.findall(r"epoch \d+: loss (\S+), (\d+) of (\d+) ", output)
    return [(float(loss), int(right), int(seen)) for loss, right, seen in lines]


def idx_bytes(values):
    header = struct.pack(f">I{values.ndim}I", 0x800 + values.ndim, *values.shape)
    return header + values.astype(np.uint8).tobytes()


def write_idx(path, values):
    content = idx_bytes(values)
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)
    return path


def striped_images(count, seed):
    """Noise, with a bright stripe at a height that the label decides."""
    random = np.random.default_rng(seed)
    labels = random.integers(10, size=count)
    images = random.integers(100, size=(count, 28, 28))
    for image, label in zip(images, labels, strict=True):
        image[4 + 2 * label : 6 + 2 * label] += 150
    return images, labels
