"""Checks that what a job names is installed."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import fsspec
from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

from tuneguard.api.spec import Spec
from tuneguard.api.spelling import did_you_mean


def _trackers(args: dict[str, Any]) -> list[str]:
    asked = args.get("report_to", [])
    return [name for name in map(str, asked if isinstance(asked, list) else [asked]) if name not in ("none", "all")]


def _protocol(spec: Spec) -> str | None:
    return spec.export.push and spec.export.push.partition("://")[0]


def unknown_libraries(spec: Spec, args: dict[str, Any]) -> Iterator[str]:
    for name in _trackers(args):
        if name not in INTEGRATION_TO_CALLBACK:
            hint = did_you_mean(name, INTEGRATION_TO_CALLBACK)
            yield f"training.args.report_to: there is no tracker {name!r:.60}{hint}"
    if (protocol := _protocol(spec)) and protocol not in (known := fsspec.available_protocols()):
        yield f"export.push: there is no file system {protocol}://{did_you_mean(protocol, known)}"


def unused_kernels(spec: Spec) -> Iterator[str]:
    """Fused kernels that are installed, each with the setting that turns it on. They round differently, so none is."""
    if find_spec("liger_kernel") and spec.training.args.get("use_liger_kernel") is None:
        yield "Liger's fused layers are installed. training.args.use_liger_kernel: true turns them on."
    packages = {"flash_attn_interface": "flash_attention_3", "flash_attn": "flash_attention_2"}
    name = next((name for package, name in packages.items() if find_spec(package)), None)
    if name and spec.model.attn_implementation is None:
        yield f"FlashAttention is installed. model.attnImplementation: {name} turns it on."


def missing_libraries(spec: Spec, args: dict[str, Any]) -> Iterator[str]:
    for name in _trackers(args):
        if name in INTEGRATION_TO_CALLBACK and name not in get_available_reporting_integrations():
            yield f"training.args.report_to names {name}, which is not installed"
    needs = {
        "liger_kernel": args.get("use_liger_kernel") and "training.args.use_liger_kernel",
        "bitsandbytes": spec.model.quantization and "model.quantization",
        "deepspeed": spec.zero_stage and "strategy: deepspeed",
    }
    for package, setting in needs.items():
        if setting and find_spec(package) is None:
            yield f"{setting} needs the package {package}, which is not installed"
    if (protocol := _protocol(spec)) and protocol in fsspec.available_protocols():
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            yield f"export.push needs a package that is not installed: {error}"
