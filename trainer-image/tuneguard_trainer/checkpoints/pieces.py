"""Tensors that any ranks can read: safetensors files, whose metadata says where in which tensor a piece belongs."""

import json
import math
import os
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import safe_open

from tuneguard.storage.manifests import File

CHUNK_ELEMENTS = 2**22
"""So many at a time pass through host memory on their way from a GPU."""
_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.bool: "BOOL",
}


class Piece(NamedTuple):
    """A run of a tensor's elements, in row-major order."""

    name: str
    offset: int
    tensor: torch.Tensor


def write_pieces(folder: Path, path: str, pieces: Mapping[str, Piece]) -> File:
    """`pieces` is by key in the file. The library's writer would hold them all in host memory, and could not hash."""
    widest_first = dict(sorted(pieces.items(), key=lambda each: -each[1].tensor.element_size()))  # so each is aligned
    digest = xxhash.xxh3_64()
    with (folder / path).open("wb") as file:
        for data in chain([_header(widest_first)], *(_chunks(each.tensor) for each in widest_first.values())):
            digest.update(data)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
        return File(path=path, size=file.tell(), xxh3=digest.hexdigest())


def _header(pieces: Mapping[str, Piece]) -> bytes:
    places = {key: [name, offset] for key, (name, offset, _) in pieces.items()}
    entries: dict[str, object] = {"__metadata__": {"format": "pt", "places": json.dumps(places)}}
    end = 0
    for key, (_, _, tensor) in pieces.items():
        start, end = end, end + tensor.nbytes
        entries[key] = {"dtype": _TYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _chunks(tensor: torch.Tensor) -> Iterator[Any]:
    for chunk in tensor.detach().reshape(-1).split(CHUNK_ELEMENTS) if tensor.numel() else ():
        yield chunk.cpu().contiguous().view(torch.uint8).numpy().data


class _Stored(NamedTuple):
    offset: int
    end: int
    key: str
    file: Any


class PieceReader:
    def __init__(self, files: Iterable[Any]) -> None:
        self._stored = defaultdict[str, list[_Stored]](list)
        for file in files:
            for key, (name, offset) in json.loads(file.metadata()["places"]).items():
                end = offset + math.prod(file.get_slice(key).get_shape())
                self._stored[name].append(_Stored(offset, end, key, file))

    @torch.no_grad()
    def fill(self, piece: Piece) -> None:
        """Copies into the piece's tensor what was stored of its elements, however that was cut."""
        parts, start, end = [], piece.offset, piece.offset + piece.tensor.numel()
        for stored in sorted(self._stored[piece.name], key=lambda each: each.offset):
            if stored.offset <= start < min(stored.end, end):
                mapped = stored.file.get_tensor(stored.key).view(-1)
                parts.append(mapped[start - stored.offset : end - stored.offset])
                start += len(parts[-1])
        if start < end:
            raise RuntimeError(f"the checkpoint lacks element {start:,} of {piece.name}")
        if parts:
            piece.tensor.copy_((torch.cat(parts) if len(parts) > 1 else parts[0]).view(piece.tensor.shape))


@contextmanager
def reading_pieces(paths: Iterable[Path]) -> Iterator[PieceReader]:
    with ExitStack() as files:
        yield PieceReader([files.enter_context(safe_open(path, "pt")) for path in paths])
