import copy
import random

import pytest
import torch
from rule_harness import Probe, check, resolve, table_targets
from rule_samples import call, real, samples_by_target

TARGETS = table_targets()

# Their rules keep every dimension whole.
NEVER_SPLIT = {
    "aten.arange.default",
    "aten.arange.start",
    "aten.arange.start_step",
    "aten.eye.default",
    "aten.eye.m",
    "aten.linspace.default",
    "aten.logspace.default",
    "aten.masked_scatter.default",
    "aten.masked_scatter_backward.default",
    "aten.prod.default",
}


@pytest.fixture(scope="module")
def probe():
    with Probe() as process:
        yield process


@pytest.fixture(scope="module")
def samples():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield samples_by_target(TARGETS)
    torch.set_num_threads(threads)


def splits(way):
    return any(p["shards"][0]["indices"] for p in way["operands"] + way["results"])


def passes_partial_sums(way):
    return not splits(way) and any(len(p["shards"][0]["group"]) > 1 for p in way["operands"])


@pytest.mark.parametrize("target", TARGETS)
def test_every_strategy_gives_the_whole_result(target, samples, probe):
    assert samples[target], f"add a sample of {target} to rule_samples.py"
    torch.manual_seed(0)
    checked = []
    for sample in samples[target]:
        ways = probe.ways(sample.as_call(), two_axes=2 if TARGETS[target] else 24)
        assert ways is not None, f"the rule does not accept {sample.as_call()}"
        check(sample, ways)
        checked += ways
    assert any(map(splits, checked)) == (target not in NEVER_SPLIT)
    if "backward" in target:
        assert any(map(passes_partial_sums, checked)), "a derivative is linear in its gradient"


def test_every_functional_pointwise_op_of_torch_has_a_rule():
    tagged = set()
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::"):
            continue
        op = resolve(name.replace("::", ".") + ("" if "." in name else ".default"))
        if (
            torch.Tag.pointwise in op.tags
            and torch.Tag.nondeterministic_seeded not in op.tags
            and not op._schema.is_mutable
            and str(op._schema.returns[0].type) == "Tensor"
        ):
            tagged.add(str(op))
    assert "aten.add.Tensor" in tagged
    assert tagged - {target for target, is_pointwise in TARGETS.items() if is_pointwise} == set()


@pytest.mark.parametrize(
    ("sample", "wrong_rule"),
    [
        (call("_softmax", real(4, 6), 1, False), "aten.exp.default"),
        (call("add.Tensor", real(4, 6), 5), "aten.mul.Tensor"),
        (call("relu", real(4, 6)), "aten.neg.default"),
        (call("amax", real(4, 6), [1]), "aten.amin.default"),
        (call("amax", real(4, 2), [1]), "aten.any.dims"),
        (call("mean.dim", real(4, 6), [1]), "aten.sum.dim_IntList"),
    ],
    ids=["mixed row", "constant", "not linear", "reduction", "empty shard", "divisor"],
)
def test_the_harness_catches_a_wrong_rule(sample, wrong_rule, probe):
    ways = probe.ways(sample.as_call() | {"target": wrong_rule})
    with pytest.raises(AssertionError, match=r"is wrong|fails"):
        check(sample, ways)


def damage(call, chance):
    """Changes one argument, shape or count of tensors."""
    junk = [None, True, -1, 0, 7, 2**63 - 1, -(2**63), 0.5, "x", [], [None], [9, -9], [[0]]]
    junk += [{"operand": 0}, {"operand": 99}, [{"operand": 0}]]
    arguments, tensors = call["arguments"], call[chance.choice(["operands", "results"])]
    match chance.randrange(6):
        case 0 if arguments:
            del arguments[chance.choice(list(arguments))]
        case 1 | 2 if arguments:
            arguments[chance.choice(list(arguments))] = chance.choice(junk)
        case 3 if tensors:
            tensors.pop()
        case _ if tensors:
            shape = chance.choice(tensors)["shape"]
            at = chance.randint(0, len(shape))
            shape[at : at + chance.randint(0, 3)] = chance.choices(
                [0, 1, 7], k=chance.randint(0, 1)
            )


def test_a_damaged_call_has_no_rule_or_one_that_fits_its_tensors(samples, probe):
    """The probe exits if a strategy does not fit."""
    chance = random.Random(0)
    refused = 0
    for target, group in samples.items():
        for intact in (sample.as_call() for sample in group):
            for _ in range(1 if TARGETS[target] else 10):
                damaged = copy.deepcopy(intact)
                damage(damaged, chance)
                refused += probe.ways(damaged, one_axis=2) is None
    assert refused > len(samples)
