"""Finds the weights that `from_pretrained` would misread under their state-dict names.

It applies a family's rules for hub files to every file. A name that they turn into one that the
model lacks is tried again as it was, so a rule does harm only if it leads to another of its names.
"""

from typing import Any


def misread_names(model: Any) -> list[str]:
    """`model` is a PreTrainedModel."""
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # Before version 5, there are no such rules.
        return []
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    # These first compare shapes, and leave a tensor alone that fits.
    harmless: set[str | None] = {
        pattern
        for rule in converters
        if all(getattr(operation, "check_dims", False) for operation in rule.operations)
        for pattern in rule.source_patterns
    } | {None}
    state = model.state_dict(keep_vars=True)
    misread = []
    for name in sorted(state, key=loading.dot_natural_key):
        read_as, pattern = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, state
        )
        if read_as in state and (state[read_as] is not state[name] or pattern not in harmless):
            misread.append(name)
    return misread
