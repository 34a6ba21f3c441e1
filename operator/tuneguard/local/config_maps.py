"""Lets a job file that brings its data or its script in a ConfigMap run on this machine as it does in a cluster."""

import base64
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

from tuneguard.api.base import BadInput
from tuneguard.api.spec import Spec


def with_local_config_maps(spec: Spec, objects: list[dict[str, Any]], folder: Path) -> Spec:
    """Writes out the files that ConfigMaps among `objects` would provide, and points the spec at the copies."""
    try:
        files = _mounted_files(spec, objects)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BadInput(f"A ConfigMap in the job file, or its volume, is malformed: {error!r}") from None
    shutil.rmtree(folder, ignore_errors=True)  # a folder or a glob must not find the files of an earlier run
    for path, content in files.items():
        copy = folder / path.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)

    def local(location: str) -> str:
        named = PurePosixPath(location)
        provided = named.is_absolute() and any(named in (path, path.parent) or path.match(location) for path in files)
        return str(folder / named.relative_to("/")) if provided else location

    spec = spec.model_copy(deep=True)
    spec.dataset.train = spec.dataset.train and local(spec.dataset.train)
    for each in spec.dataset.mix or ():
        each.train = local(each.train)
    spec.model.chat_template = spec.model.chat_template and local(spec.model.chat_template)
    spec.dataset.eval = spec.dataset.eval and local(spec.dataset.eval)
    spec.script = spec.script and local(spec.script)
    spec.rewards = [str(each._replace(location=local(each.location))) for each in spec.named_rewards] or None
    return spec


def _mounted_files(spec: Spec, objects: list[dict[str, Any]]) -> dict[PurePosixPath, bytes]:
    maps = {each.get("metadata", {}).get("name"): each for each in objects if each.get("kind") == "ConfigMap"}
    volumes = {each.get("name"): each.get("configMap") or {} for each in spec.volumes}
    files = {}
    for mount in spec.volume_mounts:
        volume = volumes.get(mount.get("name"))
        if not volume or volume.get("name") not in maps:
            continue
        contents = _contents(maps[volume["name"]])
        if volume.get("items"):
            contents = {item["path"]: contents[item["key"]] for item in volume["items"]}
        part = mount.get("subPath", "")
        for name, content in contents.items():
            if PurePosixPath(name).is_relative_to(part) or not part:
                path = PurePosixPath("/", mount["mountPath"], PurePosixPath(name).relative_to(part))
                if ".." in path.parts:
                    raise BadInput(f"The ConfigMap {volume['name']} cannot provide {path}: a path may not hold '..'")
                files[path] = content
    return files


def _contents(config_map: dict[str, Any]) -> dict[str, bytes]:
    texts = {key: str(text).encode() for key, text in (config_map.get("data") or {}).items()}
    return texts | {key: base64.b64decode(text) for key, text in (config_map.get("binaryData") or {}).items()}
