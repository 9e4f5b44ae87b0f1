"""What a forward keeps in Python either leaves every step alike, or is refused. It is undone."""

import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from exported_step import Formula, check_formula, export, export_formula
from torch import nn

import hyperplan

TABLES, calls = {}, 0


def initialise_once(m, h):
    if not m.ready:
        m.mean.copy_(h.detach().mean(0))
        m.ready = True
    return h - m.mean


def warm_up(m, h):
    result = h.sin() if m.phase == "warm" else h.tanh()
    m.phase = "steady"
    return result


def count(m, h):
    m.nested["steps"][0] += 1
    return h * m.nested["steps"][0]


def count_in_an_object(m, h):
    m.schedule.steps += 1
    return h * m.schedule.steps


def count_globally(m, h):
    globals()["calls"] += 1
    return h * calls


def carry_in_a_dict(m, h):
    result = h - m.nested["mean"]
    m.nested["mean"] = h.detach().mean(0)
    return result


def carry_in_a_list(m, h):
    m.log.append(h.detach())
    return h * m.log[0]


def carry_in_a_new_buffer(m, h):
    result = h if m.unset is None else h * m.unset
    m.unset = h.detach()
    return result


def keep_the_first_weights(m, h):
    if m.nothing is None:
        m.nothing = m.weight.detach().clone()
    return h - m.nothing


def keep_the_first_noise(m, h):
    if m.nothing is None:
        m.nothing = torch.rand(6)
    return h * m.nothing


def stateful(function):
    model = Formula(function, ready=False, phase="warm", log=[], nothing=None)
    model.nested, model.schedule = {"steps": [0], "mean": torch.ones(6)}, SimpleNamespace(steps=0)
    model.mean, model.table = nn.Buffer(torch.zeros(6)), nn.Buffer(torch.ones(6), persistent=False)
    model.register_buffer("unset", None)
    return model


def assert_untouched(model):
    assert (model.ready, model.phase, model.log, model.nothing) == (False, "warm", [], None)
    assert (model.nested["steps"], model.schedule.steps, calls, model.unset) == ([0], 0, 0, None)
    assert type(model.nested["mean"]) is torch.Tensor


@pytest.mark.parametrize(
    ("function", "name", "code"),
    [
        (initialise_once, "'ready'", "h - m.mean"),
        (warm_up, "'phase'", "h.tanh()"),
        (count, "'nested['steps'][0]'", "return h * m.nested"),
        (count_in_an_object, "'schedule.steps'", "return h * m.schedule"),
        (count_globally, ".calls'", "return h * calls"),
        (carry_in_a_dict, "'nested['mean']'", 'm.nested["mean"] = '),
        (carry_in_a_list, "'log[0]'", "m.log[0]"),
        (carry_in_a_new_buffer, "'unset'", "h * m.unset"),
        (keep_the_first_weights, "'nothing'", "h - m.nothing"),
        (keep_the_first_noise, "'nothing'", "h * m.nothing"),
    ],
)
def test_state_that_changes_the_step_is_refused(function, name, code):
    model = stateful(function)
    with pytest.raises(hyperplan.HyperPlanError) as caught:
        export(model, model.batch())
    assert name in caught.value.cause
    assert code in str(caught.value)
    assert_untouched(model)


def test_after_one_run_a_flag_has_settled():
    model = stateful(initialise_once)
    model(**model.batch())
    assert not export(model, model.batch()).find("assign")


@pytest.mark.filterwarnings("error:each forward")
def test_state_that_leaves_the_step_alike_is_accepted():
    def function(m, h):
        if not m.ready:
            m.ready, m.nothing, m.table = True, torch.arange(6.0).cos(), torch.arange(6.0).sin()
        m.log.append(h)
        m.mean.lerp_(h.detach().mean(0), 0.1)
        return F.dropout(h, 0.5) * m.nothing + m.table + m.mean

    model = stateful(function)
    step = export(model, model.batch())
    assert step.targets.count("hyperplan.dropout.default") == 2
    assert_untouched(model)


def test_what_comes_from_a_frozen_weight_may_be_kept():
    def function(m, h):
        if m.kept is None:
            m.kept = m.frozen.exp()
        return h * m.kept

    check_formula(function, kept=None, frozen=nn.Parameter(torch.randn(6), requires_grad=False))


def test_a_counter_that_may_matter_later_gets_a_warning():
    def function(model, h):
        model.steps += 1
        return h if model.steps < 100 else -h

    with pytest.warns(UserWarning, match="each forward changes 'steps'"):
        export_formula(function, steps=0)


@functools.lru_cache(maxsize=2)
def bounded(size):
    return {"table": (torch.arange(size).sin(),)}


@functools.cache
def unbounded(size):
    return torch.arange(size).cos()


def by_hand(size):
    return TABLES.setdefault(size, torch.arange(size).exp())


def test_no_fake_tensor_stays_in_a_cache():
    other = functools.cache(torch.ones)
    kept = other(3)

    def function(_, h):
        return h * bounded(6)["table"][0] * unbounded(6) * by_hand(6)

    export_formula(function)
    check_formula(function)
    assert other(3) is kept
