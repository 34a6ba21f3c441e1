"""`make gpu-bundle`: fetches the wheels that the host in packages.txt lacks, at this environment's versions."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
BUNDLE = ROOT / ".gpu-bundle"
MOST_BYTES = 60 * 2**20
"""For the bundle and the tracked files together."""

PYTHON = "3.12"
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 40))]
MARKERS = {"python_version": PYTHON, "python_full_version": f"{PYTHON}.0", "platform_machine": "x86_64"}
# The host builds the project from the tree, so that a change of code needs no new bundle.
TOOLS = ["hatchling", "editables", "pytest", "pytest-timeout", "pytest-xdist"]
TOO_LARGE = {"torch", "numpy", "pandas", "pyarrow"}
ONLY_AS_SOURCE = {"deepspeed"}
ONLY_FOR_A_NETWORK = {"s3fs"}
_OTHER_DEVICES = re.compile(r"bitsandbytes/libbitsandbytes_(?!cpu\.|cuda130\.)")


@dataclass(frozen=True)
class Installed:
    version: str
    assumed: bool = False


def host_packages() -> dict[str, Installed]:
    lines = re.findall(r"^([\w.-]+)==(\S+)(.*)", Path(__file__).with_name("packages.txt").read_text(), re.MULTILINE)
    return {canonicalize_name(name): Installed(version, "assumed" in remark) for name, version, remark in lines}


def wanted() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    return [*project["dependencies"], *extras["trainer"], *extras["deepspeed"], *TOOLS]


def lacking(requirements: Iterable[str], host: dict[str, Installed]) -> set[str]:
    """What has to travel. A version that is only assumed is not trusted with a bound, if a wheel can travel instead."""
    found: set[str] = set()
    waiting = list(map(Requirement, requirements))
    while waiting:
        need = waiting.pop()
        name = canonicalize_name(need.name)
        if name in found | ONLY_FOR_A_NETWORK or (need.marker and not need.marker.evaluate(MARKERS | {"extra": ""})):
            continue
        has = host.get(name)
        serves = has is not None and need.specifier.contains(has.version)
        if name in TOO_LARGE:
            if not serves:
                sys.exit(f"{need} is too large to carry, and the host has {has.version if has else 'none'}.")
        elif not serves or (has and has.assumed and need.specifier):
            found.add(name)
            waiting += map(Requirement, metadata.requires(name) or [])
    return found


def _pip(*words: object) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", *map(str, words), "--no-deps", "-c", ROOT / "constraints.txt"]
    subprocess.run(command, check=True, env=os.environ | {"DS_BUILD_OPS": "0"})


def keep_one_cuda(wheel: Path) -> None:
    """bitsandbytes brings a library for each CUDA and ROCm release, which is nine tenths of it."""
    whole = wheel.rename(wheel.with_suffix(".whole"))
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(wheel, "w") as cut:
        for entry in (each for each in source.infolist() if not _OTHER_DEVICES.match(each.filename)):
            content = source.read(entry)
            if entry.filename.endswith(".dist-info/RECORD"):
                lines = content.decode().splitlines(keepends=True)
                content = "".join(line for line in lines if not _OTHER_DEVICES.match(line)).encode()
            cut.writestr(entry, content)
    whole.unlink()


def _tracked_bytes() -> int:
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    return sum(path.stat().st_size for name in listed if (path := ROOT / name).is_file())


def main() -> None:
    names = lacking(wanted(), host_packages())
    target = ["--only-binary=:all:", f"--python-version={PYTHON}", *(f"--platform={each}" for each in PLATFORMS)]
    with TemporaryDirectory() as folder:
        _pip("download", "--dest", folder, *target, *sorted(names - ONLY_AS_SOURCE))
        for name in names & ONLY_AS_SOURCE:
            _pip("wheel", "--wheel-dir", folder, name)
        for wheel in list(Path(folder).glob("bitsandbytes-*.whl")):
            keep_one_cuda(wheel)
        size = sum(each.stat().st_size for each in Path(folder).iterdir()) + _tracked_bytes()
        summary = f"{len(names)} wheels, {size / 2**20:.1f} MiB with the tracked files"
        if size > MOST_BYTES:
            sys.exit(f"The bundle would have {summary}. The limit is {MOST_BYTES // 2**20} MiB.")
        shutil.rmtree(BUNDLE, ignore_errors=True)
        shutil.copytree(folder, BUNDLE)
    BUNDLE.chmod(0o755)
    print(f"{BUNDLE.name}/ has {summary}.")


if __name__ == "__main__":
    main()
