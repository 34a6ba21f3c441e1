"""A job's processes with no way out: each attempt to reach another host is written down, and refused."""

_SITE = """
import sys

HERE = (None, "", "localhost", "127.0.0.1", "::1")


def audit(event, args):
    if event == "import" and args[0] == "bitsandbytes.backends.cpu.ops":
        import bitsandbytes.functional

        bitsandbytes.functional.has_avx512bf16 = lambda: True  # as on the hosts of most H100s
    elif event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(args[1], tuple)):
        host = args[0] if event == "socket.getaddrinfo" else args[1][0]
        if host not in HERE:
            with open({note!r}, "a") as note:
                print(host, file=note)
            raise RuntimeError("there is no network")


sys.addaudithook(audit)
"""


class NoNetwork:
    def __init__(self, folder):
        self._note, site = folder / "hosts.txt", folder / "site"
        self._note.touch()
        site.mkdir()
        (site / "sitecustomize.py").write_text(_SITE.format(note=str(self._note)))
        # TRL keeps its telemetry to itself in CI.
        self.variables = {"PYTHONPATH": str(site), "HF_ENDPOINT": "https://hub.invalid", "CI": ""}

    def env(self, **more):
        return [{"name": name, "value": value} for name, value in (self.variables | more).items()]

    @property
    def hosts(self):
        return set(self._note.read_text().split())
