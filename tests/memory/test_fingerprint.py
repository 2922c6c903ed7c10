"""The fingerprint sees the edits that a sum would miss."""

import pytest
import torch

from deepspeed_clean.memory import fingerprint

EDITS = {
    "one bit": lambda w: w.view(torch.int16)[700, 3].bitwise_xor_(torch.tensor(1)),
    "two signs": lambda w: w[:2, 3].neg_(),
    "a column's signs": lambda w: w[:, 7].neg_(),
    "two rows change places": lambda w: w[:2].copy_(w[:2].flip(0)),
    "two heads change places": lambda w: w[:, :128].copy_(w[:, :128].roll(64, 1)),
    "the halves change places": lambda w: w.copy_(w.roll(len(w) // 2, 0)),
    "the first element": lambda w: w[0, 0].add_(1),
    "the last element": lambda w: w[-1, -1].add_(1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_changes_it(edit):
    flat = torch.randn(1 + 2048 * 2048, generator=torch.Generator().manual_seed(0)).bfloat16()[1:]
    for pieces in ([flat], flat.chunk(2), flat.split(999_999)):
        before = fingerprint.of(pieces)
        assert fingerprint.of(pieces) == before
        EDITS[edit](flat.view(2048, 2048))
        assert fingerprint.of(pieces) != before
