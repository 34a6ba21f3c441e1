"""Tensors that are written in some pieces, and read in others."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tuneguard.storage.manifests import describe
from tuneguard_trainer.checkpoints import pieces
from tuneguard_trainer.checkpoints.pieces import Piece, reading_pieces, write_pieces

WHOLE = torch.arange(40.0)
cuts = st.lists(st.integers(0, len(WHOLE)), max_size=5).map(lambda at: list(pairwise([0, *sorted(at), len(WHOLE)])))


def write(folder, spans):
    for number, (start, end) in enumerate(spans):
        write_pieces(folder, str(number), {"key": Piece("weight", start, WHOLE[start:end])})
    return sorted(folder.iterdir(), reverse=True)


@settings(deadline=None, max_examples=50)
@given(cuts, cuts)
def test_any_cut_reads_what_any_other_wrote(tmp_path_factory, written, read):
    found = torch.full_like(WHOLE, -1)
    with reading_pieces(write(tmp_path_factory.mktemp("pieces"), written)) as reader:
        for start, end in read:
            reader.fill(Piece("weight", start, found[start:end]))
    assert found.equal(WHOLE)


@pytest.mark.parametrize(("spans", "first"), [([(0, 10), (11, 40)], 10), ([(0, 39)], 39), ([(1, 40)], 0), ([], 0)])
def test_a_gap_is_an_error(tmp_path, spans, first):
    with reading_pieces(write(tmp_path, spans)) as reader, pytest.raises(RuntimeError, match=f"element {first} of"):
        reader.fill(Piece("weight", 0, torch.empty(40)))


def test_a_file_is_plain_safetensors_with_the_hash_that_was_taken_on_the_way(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "CHUNK_ELEMENTS", 4)
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "half": torch.randn(3, 3, dtype=torch.bfloat16),
        "transposed": torch.randn(3, 5, requires_grad=True).T,
        "count": torch.tensor(7),
        "empty": torch.empty(0, 2),
    }
    file = write_pieces(tmp_path, "file", {name: Piece(name, 0, tensor) for name, tensor in tensors.items()})
    assert file == describe(tmp_path, "file")
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
