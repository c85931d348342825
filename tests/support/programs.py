"""Programs that only tests need, installed once into the user's cache, without root."""

import asyncio
import math
import shutil
import subprocess

import pytest
import rattler

from skillyard.stack.binaries import server_binaries
from skillyard.stack.files import lock
from skillyard.stack.parts import Part


def installed(package):
    """The folder that holds the programs of a conda-forge package."""
    return (
        _once(package, lambda prefix, downloads: asyncio.run(_install([package], prefix, downloads))) / "bin"
    )


def debian_program(name, package):
    """For one that conda-forge lacks: the one on the PATH, or else Debian's, unpacked."""
    if found := shutil.which(name):
        return found
    if not shutil.which("apt-get"):
        pytest.skip(f"{name} is not installed, and there is no apt-get to fetch it with")

    def unpack(prefix, downloads):
        (downloads / "lists" / "partial").mkdir(parents=True)
        apt = [
            "apt-get",
            "-qq",
            "-o",
            f"Dir::State::Lists={downloads / 'lists'}",
            "-o",
            f"Dir::Cache={downloads}",
        ]
        subprocess.run([*apt, "update"], check=True)
        # Later releases give it a package of its own.
        if subprocess.run([*apt, "download", name], cwd=downloads).returncode:
            subprocess.run([*apt, "download", package], cwd=downloads, check=True)
        subprocess.run(["dpkg-deb", "--extract", *downloads.glob("*.deb"), prefix], check=True)

    return _once(name, unpack) / "usr" / "bin" / name


def _once(name, install):
    prefix = server_binaries().parents[1] / f"test-tools-{name}"
    with lock(prefix.with_name(f"{prefix.name}.lock"), timeout=math.inf):
        if not (prefix / "installed").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            (prefix / "downloads").mkdir(parents=True)
            install(prefix, prefix / "downloads")
            shutil.rmtree(prefix / "downloads")
            (prefix / "installed").touch()
    return prefix


async def _install(packages, prefix, downloads):
    client = rattler.Client.default_client()
    gateway = rattler.Gateway(cache_dir=downloads / "index", client=client)
    virtual = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, gateway=gateway, virtual_packages=virtual)
    await rattler.install(
        records, prefix, cache_dir=downloads / "packages", client=client, show_progress=False
    )


class Program(Part):
    """Any command, which dies with the tests. It is ready when `check` says so."""

    def __init__(self, name, folder, command, env, check=lambda: True):
        super().__init__(name, folder / f"{name}.log")
        self._command, self._env, self.is_ready = command, env, check

    def spawn(self):
        program = shutil.which(self._command[0], path=self._env.get("PATH"))
        self._launch([program, *self._command[1:]], self._env, cwd=self.log_file.parent)
