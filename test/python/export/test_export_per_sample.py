"""Calls that only look as if they mixed samples are exported in a form that shows they do not."""

import pytest
import torch
from exported_step import check_formula, export, export_and_compare
from torch import nn

ROWS, PICKS = torch.arange(4), torch.tensor([2, -1, 0, 2])
SEVERAL = torch.tensor([[0, 0], [1, -2], [2, 1], [-3, 0]])


def assigned(target, index, value):
    target[index] = value
    return target


PICKING = {
    "one": lambda h: h[torch.arange(len(h)), PICKS],
    "found": lambda h: h[ROWS, h[..., 0].argmax(1).int()],
    "several": lambda h: h[ROWS[:, None], SEVERAL],
    "shared": lambda h: h[ROWS[:, None], torch.tensor([1, 1, 0])],
    "further back": lambda h: h[ROWS[:, None], :, SEVERAL],
    "write": lambda h: assigned(h.clone(), (ROWS, PICKS), h[:, 0].sin()),
    "write a number": lambda h: assigned(h.clone(), (ROWS, slice(None), PICKS), 3),
    "add": lambda h: h.index_put((ROWS[:, None], SEVERAL), h[:, :2].sin(), accumulate=True),
}


@pytest.mark.parametrize("name", PICKING)
def test_indexing_each_row_in_turn_is_a_gather_or_a_scatter(name):
    step = check_formula(lambda _, h: PICKING[name](h), (4, 3, 5))
    assert not {"aten.index.Tensor", "aten.index_put.default"} & set(step.targets)


@pytest.mark.parametrize(
    "rows", [ROWS.flip(0), ROWS[:3], ROWS[None], ROWS * 0], ids=["reversed", "few", "across", "one"]
)
def test_other_rows_stay_an_index(rows):
    step = check_formula(lambda _, h: h[rows, SEVERAL[: rows.shape[-1], :1]], (4, 3, 5))
    assert "aten.index.Tensor" in step.targets
    step = check_formula(lambda _, h: h[rows, PICKS[: rows.shape[-1]]], (4, 3, 5))
    assert "aten.index.Tensor" in step.targets


REJOINING = {
    "unbind, cat": lambda h: torch.cat(list(h)),
    "unbind, stack": lambda h: torch.stack(h.unbind()),
    "unbind, stack behind": lambda h: torch.stack(h.unbind(), 2),
    "unbind, cat behind": lambda h: torch.cat(h.unbind(), 1),
    "unbind behind, stack": lambda h: torch.stack(h.unbind(1)),
    "uneven split": lambda h: torch.cat(h.split([1, 3])),
    "flattened pieces": lambda h: torch.cat([piece.flatten(1) for piece in h.split([2, 1], 1)], 1),
    "chunks side by side": lambda h: torch.cat(h.chunk(2), 2),
}


@pytest.mark.parametrize("name", REJOINING)
def test_joining_all_pieces_moves_no_sample_apart(name):
    step = check_formula(lambda _, h: REJOINING[name](h), (4, 3, 5))
    cuts = {"aten.cat.default", "aten.split_with_sizes.default", "aten.slice.Tensor"}
    assert not (cuts | {"aten.select.int"}) & set(step.targets)


@pytest.mark.parametrize(
    "function",
    [
        lambda h: torch.cat(h.unbind()[::-1]),
        lambda h: torch.cat(h.unbind()[:3]),
        lambda h: torch.cat((h[:2], h.sin()[2:])),
        lambda h: torch.cat((h[:3], h[2:])),
        lambda h: torch.cat([piece.view(3, -1) for piece in h.split([1, 3])], 1),
    ],
    ids=["reordered", "incomplete", "two tensors", "overlapping", "interleaved unevenly"],
)
def test_other_joins_stay(function):
    assert "aten.cat.default" in check_formula(lambda _, h: function(h), (4, 3, 5)).targets


class Merge(nn.Module):
    """Puts two rows of features for each sample where `ids` is 1."""

    def __init__(self, merge):
        super().__init__()
        self.merge, self.embed, self.project = merge, nn.Embedding(3, 4), nn.Linear(3, 4)

    def forward(self, ids, pixels):
        merged = self.merge(self.embed(ids), ids == 1, self.project(pixels).flatten(0, 1))
        return (merged.flatten() * torch.arange(merged.numel()).cos()).sum()


MERGES = {
    "broadcast": lambda x, mask, rows: x.masked_scatter(mask[..., None], rows),
    "expanded": lambda x, mask, rows: torch.masked_scatter(x, mask[..., None].expand_as(x), rows),
    "in place": lambda x, mask, rows: x.masked_scatter_(mask[..., None], rows),
    "assigned": assigned,
}
EVEN = torch.tensor([[1, 1, 0, 2, 0], [2, 1, 0, 0, 1], [0, 0, 2, 1, 1]])
UNEVEN = torch.tensor([[1, 1, 1, 1, 0], [2, 0, 0, 0, 2], [0, 0, 2, 1, 1]])


def with_pixels(ids):
    return {"ids": ids, "pixels": torch.randn(3, 2, 3)}


@pytest.mark.parametrize("ids", [EVEN, UNEVEN], ids=["even", "uneven"])
@pytest.mark.parametrize("name", MERGES)
def test_merged_features_go_by_rows(name, ids):
    step = export_and_compare(Merge(MERGES[name]), with_pixels(ids))
    [forward] = step.find("hyperplan.scatter_rows.default")
    assert "(tensor<3x5x4xf32>, tensor<3x5xi1>, tensor<3x2x4xf32>)" in forward.text


@pytest.mark.parametrize(
    ("ids", "by_rows"),
    [(EVEN, True), (EVEN.to("meta"), True), (UNEVEN, False), (EVEN.triu(2), False)],
    ids=["even", "no values", "uneven", "rows to spare"],
)
def test_the_example_batch_decides(ids, by_rows):
    step = export(Merge(MERGES["broadcast"]), with_pixels(ids))
    assert ("aten.masked_scatter.default" in step.targets) != by_rows


def test_a_mask_that_follows_the_weights_stays_whole():
    def merge(x, _, rows):
        return x.masked_scatter(x[..., :1].argsort(1) < 1, rows)

    step = export_and_compare(Merge(merge), with_pixels(EVEN))
    assert "aten.masked_scatter.default" in step.targets
