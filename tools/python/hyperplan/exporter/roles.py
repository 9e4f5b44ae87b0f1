"""Says which inputs are a language model's, so that hp-run can make them from a file of tokens."""

from torch import nn

from hyperplan.exporter.graph import Graph, InputFacts, Vocabulary
from hyperplan.exporter.labels import expected_labels
from hyperplan.exporter.vocabularies import find_vocabularies


def describe_inputs(module: nn.Module, graph: Graph) -> dict[str, InputFacts]:
    vocabularies = find_vocabularies(graph)
    roles = _roles(module, graph, vocabularies)
    return {
        name: InputFacts(roles.get(name, "Other"), vocabularies.get(name, []))
        for name in graph.inputs()
        if name in roles or name in vocabularies
    }


def _roles(
    module: nn.Module, graph: Graph, vocabularies: dict[str, list[Vocabulary]]
) -> dict[str, str]:
    """Names decide where they are those of transformers, and otherwise what an input indexes."""
    inputs = graph.inputs()
    names = [name for name in inputs if name != "attention_mask"]
    if len(names) not in (1, 2) or any(len(value.shape) != 2 for value in inputs.values()):
        return {}
    # The forward reads its tokens before its labels.
    tokens = "input_ids" if "input_ids" in names else next(iter(vocabularies), None)
    if tokens is None or tokens not in names or tokens == "labels":
        return {}
    roles = {tokens: "Tokens", "attention_mask": "AttentionMask"}
    for labels in (name for name in names if name != tokens):
        sizes = [{known.size for known in vocabularies.get(name, [])} for name in (tokens, labels)]
        if not sizes[1] and labels != "labels":
            return {}
        # Labels of another vocabulary are tags, and no tokens.
        are_tags = all(sizes) and not sizes[0] & sizes[1]
        kind = None if are_tags else expected_labels(module, graph, tokens, labels)
        roles[labels] = f"{kind.title()}Labels" if kind else "Labels"
    return roles
