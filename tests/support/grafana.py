"""Checks JSON against grafana-foundation-sdk's models, which Grafana generates from its schemas.

The models read anything without complaint, so this also compares each field with its annotation.
"""

import json
import types
from enum import Enum
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.cog.runtime import UnknownDataquery

register_default_plugins()


@cache
def _fields(model):
    return get_type_hints(model)


def _fits(value, kind):
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return any(_fits(value, each) for each in args)
    if origin is Literal:
        return value in args
    if origin is list:
        return isinstance(value, list) and all(_fits(each, args[0]) for each in value)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(each, args[1]) for each in value.values())
    if isinstance(value, dict) and hasattr(kind, "from_json"):
        assert_valid(kind, value)  # the SDK leaves some lists unread
        return True
    if kind is not Any and issubclass(kind, Enum):
        return value in list(kind)
    if kind is not Any and not isinstance(value, int | float if kind is float else kind):
        return False
    if hasattr(value, "to_json"):
        _check_fields(value)
    return True


def _check_fields(instance):
    assert not isinstance(instance, UnknownDataquery), f"unknown query: {instance.data}"
    for name, kind in _fields(type(instance)).items():
        value = getattr(instance, name)
        assert _fits(value, kind), f"{type(instance).__name__}.{name} cannot be {value!r}"


def _holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and _holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return all(_holds(*pair) for pair in zip(whole, part, strict=True))
    return whole == part


def assert_valid(model, body):
    instance = model.from_json(body)
    _check_fields(instance)
    assert _holds(json.loads(JSONEncoder().encode(instance)), body), "it has a field that the model lacks"
