"""Runs a model's forward and backward once, on fake tensors, and gives the graph of that step."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from hyperplan.errors import HyperPlanError, summarize
from hyperplan.exporter import normalize
from hyperplan.exporter.graph import Graph, Kind, TensorType, Value
from hyperplan.exporter.hyper_connections import fused_hyper_connections
from hyperplan.exporter.interceptor import Interceptor
from hyperplan.exporter.locations import Locator
from hyperplan.exporter.recorder import Recorder
from hyperplan.exporter.state import FakeState


def trace_step(module: nn.Module, batch: Mapping[str, Tensor]) -> Graph:
    """The graph serves any weights and any batch of these shapes and dtypes."""
    _check_arguments(module, batch)
    locator = Locator(module)
    with _tracing_settings():
        recorder = Recorder(locator, batch)
        state = FakeState(module, recorder)
        if not state.trainable:
            raise HyperPlanError(
                f"{type(module).__name__} has no parameter that requires a gradient",
                "call requires_grad_(True) on the parameters to train",
            )
        inputs = {
            name: recorder.tensor_for(recorder.graph.declare(Kind.INPUT, TensorType.of(x), [name]))
            for name, x in batch.items()
        }
        try:
            with state.installed(), recorder.fake_mode, recorder:
                with fused_hyper_connections(module), Interceptor(recorder):
                    output = module(**inputs)
                _differentiate(_loss_in(output), recorder, state)
                state.mark_assignments()
        except HyperPlanError as error:
            error.location = error.location or locator.of_exception(error)
            raise
        except Exception as error:
            raise HyperPlanError(
                f"the model fails on a batch of {_describe(batch)}: {summarize(error)}",
                "check that module(**batch) and its backward run in plain PyTorch, "
                "and that they need no tensor's value in Python",
                locator.of_exception(error),
            ) from error
    recorder.graph.remove_dead_nodes()
    return recorder.graph


def _describe(batch: Mapping[str, Tensor]) -> str:
    return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in batch.items())


def _check_arguments(module: object, batch: object) -> None:
    if not isinstance(module, nn.Module):
        raise HyperPlanError(
            f"the model is of type {type(module).__name__}, not a torch.nn.Module",
            "give a module whose forward returns the loss, and then its batch",
        )
    remedy = "give a dict of tensors, named as forward's arguments, with samples along dimension 0"
    if not isinstance(batch, Mapping):
        raise HyperPlanError(f"the batch is of type {type(batch).__name__}, not a dict", remedy)
    if not batch:
        raise HyperPlanError("the batch is empty", remedy)
    for name, tensor in batch.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            found = type(tensor).__name__
            raise HyperPlanError(f"the batch maps {name!r} to a value of type {found}", remedy)
    rows = {tensor.shape[0] if tensor.dim() else 0 for tensor in batch.values()}
    if len(rows) > 1 or 0 in rows:
        raise HyperPlanError(
            f"the batch's tensors need the same, positive number of rows: {_describe(batch)}",
            remedy,
        )


def _loss_in(output: object) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not isinstance(loss, Tensor):
        raise HyperPlanError(
            f"the model returns {type(output).__name__}, which holds no loss",
            "return the loss, or an object with .loss; transformers needs 'labels' for that",
        )
    if loss.numel() != 1 or not loss.is_floating_point():
        raise HyperPlanError(
            f"the loss is {loss.dtype} of shape {list(loss.shape)}, not one floating-point number",
            "reduce it with .mean() or .sum()",
        )
    if not loss.requires_grad:
        raise HyperPlanError(
            "the loss depends on no parameter that requires a gradient",
            "look for a detach() or torch.no_grad() between the parameters and the loss",
        )
    return loss


def _differentiate(loss: Tensor, recorder: Recorder, state: FakeState) -> None:
    graph = recorder.graph
    graph.mark_loss(normalize.reshape(graph, recorder.value_of(loss), ()))
    weights, tensors = zip(*state.trainable, strict=True)
    found: dict[Value, Tensor] = {}
    gradients = torch.autograd.grad(loss, tensors, allow_unused=True)
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient is not None:
            found[weight] = found[weight] + gradient if weight in found else gradient
    if not found:
        raise HyperPlanError(
            "the loss depends on none of the module's parameters",
            "register the tensors to train as nn.Parameter attributes, or in an nn.ModuleList",
        )
    graph.mark_gradients({weight: recorder.value_of(total) for weight, total in found.items()})


@contextmanager
def _tracing_settings() -> Iterator[None]:
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(torch.inference_mode(False))
        enter(torch.enable_grad())
        # Otherwise autograd differentiates a write to a view through as_strided.
        enter(torch.autograd.grad_mode._force_original_view_tracking(True))
        # Otherwise an LSTM becomes an op that only one CPU library has.
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        # Gradient checkpointing would draw new random numbers in the backward. Recomputing is the
        # compiler's decision, so both of its forms just call their function.
        checkpoint = torch.utils.checkpoint
        direct = SimpleNamespace(apply=lambda function, _, *args: function(*args))
        enter(mock.patch.object(checkpoint, "CheckpointFunction", direct))
        enter(mock.patch.object(checkpoint, "_checkpoint_without_reentrant_generator", _no_hooks))
        enter(torch.compiler.set_stance("force_eager"))
        # These assertions of transformers read tensors' values.
        enter(mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"))
        # Fake tensors log a traceback for each error that they raise.
        enter(
            mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)
        )
        yield


def _no_hooks(*args: object, **kwargs: object) -> Iterator[None]:
    yield
