"""Each formula's exported loss and gradient equal eager PyTorch's, in the IR's normal form."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from exported_step import Formula, check_formula, export_and_compare, export_formula
from torch import nn
from torch.utils.checkpoint import checkpoint

LABELS = torch.tensor([2, -100, 0, 5])
CLASS_WEIGHTS = torch.linspace(0.5, 2, 6)
TARGET = torch.linspace(0.05, 0.95, 24).reshape(4, 6)
KEEP = TARGET.mul(40).sin() > 0

NOT_NORMAL = re.compile(
    r"aten\.(_?(unsafe_)?view|(un)?squeeze|t|transpose|split|unbind|stack|clone|detach|alias|copy"
    r"|lift_fresh|as_strided|\w*[a-z]_|(?!_to_)\w+_copy|\w+_like|new_\w+|zeros?|ones|empty|fill"
    r"|scalar_tensor|mean|var|std|\w*_mean|linalg_vector_norm|\w*batch_norm\w*|\w+_loss\w*"
    r"|binary_cross_entropy\w*|_trilinear|_cdist\w+|_euclidean_dist|log_sigmoid_\w+"
    r"|masked_scatter_backward)\..*|aten\.(add|sub|mul|div)\.Scalar.*|aten\.masked_fill\.Tensor"
)


def assigned(target, index, value):
    target[index] = value
    return target


def written_through_views(h):
    whole = h.clone()
    early, (left, right) = whole.t()[1:], whole.detach().split([2, 4], 1)
    whole.view(2, 2, 6).permute(2, 0, 1)[1:5:2, 1].mul_(3)
    whole.diagonal(1).add_(h[:, 0])
    whole.unsqueeze(0).expand(1, 4, 6)[0, -1].neg_()
    right.add_(1)
    whole.detach().unbind(0)[2].sub_(left.sum())
    return early.sum() + whole


def with_out(h):
    total = torch.empty(0)
    torch.add(h.detach(), 2, out=total)
    return h * total


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 7 * grad * ctx.saved_tensors[0]


FORMULAS = {
    "reshapes": lambda h: h.view(2, -1).unsqueeze(1).squeeze().t().reshape(3, 8).flatten(),
    "permutes": lambda h: h.view(2, 2, 6).permute(-1, 0, 1).transpose(0, 1).movedim(0, 2),
    "slices": lambda h: h[-3:, ::2][:, 1:99] + h[-1, -2] + h[:][5:2].sum(),
    "splits": lambda h: h.chunk(4, -1)[1] * h.split([1, 2, 3], 1)[1] + h.split(9)[0][:, :2],
    "unbind and stack": lambda h: torch.stack(h.unbind(-1)[::-2], -1),
    "cat with nothing": lambda h: torch.cat([torch.tensor([]), h, h[:0], TARGET.double()], -2),
    "view copies": lambda h: torch.slice_copy(torch.t_copy(h), 0, 1, 4),
    "expand and repeat": lambda h: h[:, None].expand(-1, 3, -1) * h[:1].repeat(3, 1),
    "unfold": lambda h: h.unfold(1, 3, 2),
    "creation": lambda h: h * h.new_full([6], 1e-7) + h * torch.ones_like(h) + torch.eye(4, 6),
    "casts": lambda h: h.double().float().to(h.dtype) * (h > 0).long(),
    "infinity": lambda h: h.masked_fill(~KEEP, -math.inf).softmax(-1),
    "huge numbers": lambda h: h.clamp(-1e30, 1e16) * torch.full([], 2**63 - 1).sign(),
    "literals": lambda h: h * torch.tensor([1, 2, 3, 4, 5, 6]).mul_(2) * torch.tensor(True),
    "filled by a tensor": lambda h: h.masked_fill(KEEP, h.sum().double()),
    "masked scatter": lambda h: h.masked_scatter(KEEP[0], h.sin().t()),
    "log sigmoid": lambda h: F.logsigmoid(h * torch.tensor([0, 1, 1, 1, 100, -100])),
    "indexing": lambda h: h[[0, 0, 3]][:, torch.tensor([5, 1])],
    "complex": lambda h: torch.view_as_real(torch.view_as_complex(h.view(4, 3, 2)) ** 2),
    "in place": lambda h: h.clone().mul_(2).add_(h, alpha=3).relu_(),
    "in place with promotion": lambda h: h.clone().mul_(TARGET.double()),
    "in-place views": lambda h: h.clone().unsqueeze_(0).transpose_(1, 2),
    "assigned slice": lambda h: assigned(h.new_zeros(4, 8), (..., slice(1, 7)), h),
    "assigned number": lambda h: assigned(h.clone(), (slice(None), 0), 1.5),
    "assigned by mask": lambda h: assigned(h.clone(), h > 0, 0),
    "assigned by index": lambda h: assigned(h.clone(), [2, 0], h[1:3]),
    "written through views": written_through_views,
    "out=": with_out,
    "detach": lambda h: h * h.detach(),
    "custom function": Cube.apply,
    "checkpoint": lambda h: checkpoint(torch.sin, h, use_reentrant=False),
    "reentrant checkpoint": lambda h: checkpoint(torch.sin, h, use_reentrant=True),
    "known branch": lambda h: h * 2 if torch.arange(4).sum() == 6 else h,
    "known numbers": lambda h: h * TARGET.max().item() * sum(torch.arange(3).tolist()),
    "mean": lambda h: h.mean() + h.mean(0) + h.mean((-1,), keepdim=True) + h.sum().mean(0),
    "var": lambda h: h.var() + h.var(0, correction=0) + h.std(1, keepdim=True),
    "var_mean": lambda h: sum(torch.var_mean(h, 0)) * sum(torch.std_mean(h, 0, correction=2)),
    "norms": lambda h: h.norm() + sum(h.norm(p, 0) for p in (0, 1, 3, math.inf, -math.inf)),
    "normalize": lambda h: F.normalize(h) * F.cosine_similarity(h, TARGET, 0),
    "pooling": lambda h: F.adaptive_avg_pool2d(h.view(2, 2, 2, 3), 1),
    "pooling, channels last": lambda h: F.adaptive_avg_pool2d(h.view(2, 2, 2, 3).movedim(3, 1), 1),
    "pooling, transposed": lambda h: F.adaptive_avg_pool1d(h.view(2, 4, 3).mT, 1),
    "pooling, 3d": lambda h: F.adaptive_avg_pool3d(h.view(1, 2, 2, 2, 3).movedim(4, 1), [1] * 3),
    "bilinear": lambda h: F.bilinear(h[:, :2], h[:, 2:], h.view(3, 2, 4).sin(), h[0, :3]),
    "cdist": lambda h: sum(torch.cdist(h.view(2, 2, 6), h, p) for p in (0, 0.5, 1, 2, 3, math.inf)),
    "cdist by products": lambda h: torch.cdist(h.view(2, 2, 6), h.repeat(7, 1) + 1),
    "layer norm": lambda h: F.layer_norm(h, [6]) + F.group_norm(h, 2),
    "rms norm": lambda h: F.rms_norm(h, [6], h[0]) + F.rms_norm(h, [6]) + F.rms_norm(h, [4, 6], h),
    "class weights": lambda h: F.cross_entropy(h, LABELS, CLASS_WEIGHTS),
    "smoothing": lambda h: F.cross_entropy(h, LABELS, CLASS_WEIGHTS, label_smoothing=0.1),
    "soft labels": lambda h: F.cross_entropy(h, TARGET),
    "one sample": lambda h: F.cross_entropy(h[0], LABELS[0]),
}

LOSSES = {
    "cross entropy": lambda h, **k: F.cross_entropy(h, LABELS, **k),
    "per pixel": lambda h, **k: F.cross_entropy(h.view(2, 6, 2), LABELS.view(2, 2), **k),
    "nll": lambda h, **k: F.nll_loss(h, LABELS, CLASS_WEIGHTS, **k),
    "nll per pixel": lambda h, **k: F.nll_loss(h.view(2, 6, 2, 1), LABELS.view(2, 2, 1), **k),
    "mse": lambda h, **k: F.mse_loss(h, h.flip(0) * TARGET, **k),
    "l1": lambda h, **k: F.l1_loss(h, TARGET, **k),
    "smooth l1": lambda h, **k: F.smooth_l1_loss(h, TARGET, beta=0.7, **k),
    "huber": lambda h, **k: F.huber_loss(h, TARGET, delta=0.7, **k),
    "soft margin": lambda h, **k: F.soft_margin_loss(h, KEEP * 2.0 - 1, **k),
    "bce": lambda h, **k: F.binary_cross_entropy(h.sigmoid(), TARGET, CLASS_WEIGHTS, **k),
    "bce with logits": lambda h, **k: F.binary_cross_entropy_with_logits(
        h, TARGET, TARGET + 1, pos_weight=CLASS_WEIGHTS, **k
    ),
    "gaussian nll": lambda h, **k: F.gaussian_nll_loss(h, TARGET, h.flip(0).exp(), **k),
    "kl": lambda h, **k: F.kl_div(h.log_softmax(-1), TARGET, **k),
}

LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(4),
    "batch norm, eval": lambda: nn.BatchNorm1d(4).eval(),
    "batch norm, bare": lambda: nn.BatchNorm1d(4, affine=False, track_running_stats=False),
    "instance norm": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 2, 3, bias=False), nn.MaxPool1d(2)),
    "lstm": lambda: nn.LSTM(6, 3),
    "gru": lambda: nn.GRU(6, 3),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)),
    "encoder layer": lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0),
}


def assert_normal(step):
    assert not list(filter(NOT_NORMAL.fullmatch, step.targets))
    assert not re.search(r"device|layout|memory_format|shape = \[[^]]*-1", step.text)


@pytest.mark.parametrize("name", FORMULAS)
def test_formula(name):
    assert_normal(check_formula(lambda _, h: FORMULAS[name](h)))


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", LOSSES)
def test_loss(name, reduction):
    assert_normal(check_formula(lambda _, h: LOSSES[name](h, reduction=reduction)))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_multi_margin_loss_is_reduced_by_a_sum(reduction):
    def function(_, h):
        return F.multi_margin_loss(h, LABELS.abs() % 6, 2, 0.5, CLASS_WEIGHTS, reduction=reduction)

    assert "reduction = 0" in check_formula(function).find("aten.multi_margin_loss.default")[0].text


@pytest.mark.parametrize(
    ("function", "splits", "slices"),
    [
        (lambda h: h[:, 4:] * h[:, :1].sin() + h[:, 1:4].sum(), 1, 0),
        (lambda h: h[:2] * h[2:].cos() + h[-2:].detach(), 1, 0),
        (lambda h: h.sin() + torch.cat([-h[:, 3:], h[:, :3]], 1) * h, 2, 0),
        (lambda h: torch.cat([h[:, :6].sin(), h[:, 6:]], 1), 0, 0),
        (lambda h: h[:, :4] * h[:, 2:], 0, 4),
        (lambda h: h[:, :2] * h[:, 4:], 0, 4),
        (lambda h: h[:, ::2] * h[:, 1::2], 0, 4),
    ],
)
def test_slices_that_tile_a_dimension_are_one_split(function, splits, slices):
    """The gradient of the model's own cat is two slices, which tile too."""
    targets = check_formula(lambda _, h: function(h)).targets
    assert targets.count("aten.split_with_sizes.default") == splits
    assert sum(target.startswith("aten.slice") for target in targets) == slices


@pytest.mark.parametrize(
    "function",
    [
        lambda h: assigned(h.clone(), h > 0, 2),
        lambda h: assigned(h.clone(), h[:, 0] > 0, CLASS_WEIGHTS),
        lambda h: assigned(h.clone(), (slice(None), h[0] > 0), TARGET[:, :1]),
        lambda h: h.index_put([h[:, 0] > 0], TARGET[:1], accumulate=True),
    ],
)
def test_assigning_under_a_mask_needs_no_count_of_it(function):
    assert "aten.index_put.default" not in check_formula(lambda _, h: function(h)).targets


def test_norms_of_16_bits_keep_their_statistics_in_float32():
    """As they are traced, their dtype would be right for the CPU only."""
    norms = nn.Sequential(nn.LayerNorm(6), nn.GroupNorm(2, 4))
    model = Formula(lambda model, h: model.norms(h), (3, 4, 6), norms=norms).bfloat16()
    step = export_and_compare(model, model.batch(), 5e-2)
    for name in ("layer", "group"):
        [norm] = step.find(f"aten.native_{name}_norm.default")
        assert [dtype for _, dtype in norm.types] == [torch.float32] * 3


def test_the_losses_of_16_bit_logits_are_float32():
    model = Formula(lambda _, h: F.cross_entropy(h, LABELS, reduction="none")).bfloat16()
    [loss] = export_and_compare(model, model.batch(), 5e-2).find("hyperplan.cross_entropy.default")
    assert loss.types[0] == ((4,), torch.float32)


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    def apply(model, h):
        result = model.layer(h)
        return result[0] if isinstance(result, tuple) else result

    assert_normal(check_formula(apply, (3, 4, 6), layer=LAYERS[name]()))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 5e-2)])
def test_other_precisions(dtype, tolerance):
    def function(model, h):
        return F.cross_entropy(model.norm(h), LABELS) + h.mean(0) + h.std()

    model = Formula(function, norm=nn.RMSNorm(6)).to(dtype)
    export_and_compare(model, model.batch(), tolerance)


def test_autocast_chooses_the_dtypes():
    def function(_, h):
        with torch.autocast("cpu"):
            h = F.scaled_dot_product_attention(*[h.view(1, 1, 4, 6)] * 3)
            return F.cross_entropy(h.view(4, 6), LABELS)

    model = Formula(function)
    step = export_and_compare(model, model.batch(), 5e-2)
    assert step.find("hyperplan.attention.default")[0].types[0][1] == torch.bfloat16
    assert step.find("hyperplan.cross_entropy.default")[0].types[0][1] == torch.float32


def test_torch_compile_is_left_out():
    def compiler(*_):
        raise AssertionError("compiled")

    function = torch.compile(lambda _, h: h.sin(), backend=compiler)
    assert "aten.sin.default" in export_formula(function).targets


def test_ops_that_change_nothing_leave_nothing():
    def noisy(model, h):
        h = F.dropout(model.drop(h), 0.0).contiguous().float().clone()[:, :].view(24).view(4, 6)
        return h.t().t().expand(4, -1) * 1 + 0

    plain = check_formula(lambda _, h: h)
    assert check_formula(noisy, drop=nn.Dropout(0.5).eval()).targets == plain.targets
    assert not plain.find("seed")


def gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def rms_norm(x, weight, dim=-1, between=lambda scale: scale):
    return weight * (x * between(torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-3)))


@pytest.mark.parametrize(
    ("function", "target", "fused"),
    [
        (gelu, "aten.gelu.default", True),
        (lambda h: gelu(h, cubic=0.05), "aten.gelu.default", False),
        (lambda h: rms_norm(h, h[0]), "hyperplan.rms_norm.default", True),
        (lambda h: rms_norm(h, h[0], dim=0), "hyperplan.rms_norm.default", False),
        (lambda h: rms_norm(h, h), "hyperplan.rms_norm.default", False),
        (lambda h: rms_norm(h, h[0], between=torch.detach), "hyperplan.rms_norm.default", False),
        (
            lambda h: rms_norm(h.detach(), h[0], between=lambda scale: scale.add_(1)),
            "hyperplan.rms_norm.default",
            False,
        ),
    ],
)
def test_a_written_out_formula_is_fused_only_if_exact(function, target, fused):
    step = check_formula(lambda _, h: function(h))
    assert (target in step.targets) == fused
    assert any(name.startswith("aten.pow") for name in step.targets) != fused
