"""Lays the bundle over the host's packages, in an environment of its own. The host's are left as they are."""

import hashlib
import os
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[2]
BUNDLE = ROOT / ".gpu-bundle"


def installed_python(log: IO[str], seconds: float) -> Path:
    """The environment's interpreter. A later part finds it ready."""
    wheels = sorted(BUNDLE.glob("*.whl"))
    if not wheels:
        raise FileNotFoundError(f"{BUNDLE} has no wheels. Run `make gpu-bundle` where there is a network.")
    recipe = repr([sys.executable, wheels, (ROOT / "pyproject.toml").read_bytes(), os.getuid()])
    home = Path(tempfile.gettempdir(), f"tuneguard-gpu-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}")
    python, receipt = home / "bin/python", home / "installed"
    if receipt.exists():
        return python

    venv.create(home, clear=True, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    # The host's Python may be a virtual environment itself, whose packages `system_site_packages` would not reach.
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    (packages / "host.pth").write_text("".join(f"import site; site.addsitedir({each!r})\n" for each in folders))
    pip = [python, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--ignore-installed"]
    for what in (wheels, ["--no-build-isolation", "--editable", ROOT]):
        subprocess.run([*pip, *what], stdout=log, stderr=subprocess.STDOUT, check=True, timeout=seconds / 2)
    receipt.touch()
    return python
