"""Job manifests for tests."""

import copy


def merged(base, changes):
    result = copy.deepcopy(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both else value
    return result


def manifest(name="job", **spec):
    least = {"model": {"name": "model"}, "dataset": {"train": "train.jsonl"}}
    return {
        "apiVersion": "tuneguard.dev/v1alpha1",
        "kind": "FineTuneJob",
        "metadata": {"name": name},
        "spec": merged(least, spec),
    }


def script_spec(**spec):
    """A null takes out a field that `manifest` would put in."""
    program = {} if "command" in spec else {"script": "train.py"}
    return {"method": "script", "model": None, "dataset": None} | program | spec


def holds(whole, part):
    """Whether nothing of `part` is lost or changed in `whole`."""
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], each) for name, each in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def oversized(padded=False, **training):
    """A `training` section that keeps a job from fitting its slices to the memory, so that it really runs out."""
    args = {"activation_checkpointing": True} | ({"padding_free": False} if padded else {})
    return merged({"tokenBudget": 10**6, "args": args}, training)
