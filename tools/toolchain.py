"""toolchain.py FOLDER PACKAGE...: installs packages from conda-forge. toolchain.sh calls it."""

import asyncio
import sys

import rattler


async def install(folder: str, *packages: str) -> None:
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(*sys.argv[1:]))
