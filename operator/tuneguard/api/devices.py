"""Tells from a resource's name whether it is a GPU. Device plugins choose their own names, and admins rename them."""

import re

_EXTENDED = re.compile(r"(?!([^/]*\.)?kubernetes\.io/)[^/]+/|deviceclass\.resource\.kubernetes\.io/")
# NVIDIA's network operator advertises its adapters under nvidia.com too.
_OTHER_KINDS = re.compile(
    r"rdma|sriov|infiniband|mlnx|mlx|mellanox|hostdev|(\b|_)(roce|(efa|hca|ib|nics?|eni|fuse|kvm|tun)(\b|_))", re.I
)
_GPU = re.compile(r"^nvidia\.com/|gpu|accelerator|\bmig\b", re.I)
_SHARE_OF_A_CARD = re.compile(r"mem|core|shared|\bmig\b", re.I)


def may_be_gpu(name: str) -> bool:
    return bool(_EXTENDED.match(name)) and not _OTHER_KINDS.search(name)


def is_gpu(name: str) -> bool:
    return may_be_gpu(name) and bool(_GPU.search(name))


def counts_cards(name: str) -> bool:
    return is_gpu(name) and not _SHARE_OF_A_CARD.search(name)
