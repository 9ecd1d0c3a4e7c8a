"""Installs micromamba into a folder, for a machine that has no conda tool. `./dev` runs it."""

import asyncio
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def fetch(folder: Path) -> None:
    records = await solve(
        ["conda-forge"],
        ["micromamba>=2,<3"],
        gateway=Gateway(cache_dir=folder / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, folder / "tool", cache_dir=folder / "downloads", show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1])))
