"""Unmodified transformers models of several families export exactly."""

import pytest
import torch
import transformers
from exported_step import export_and_compare

SIZES = {"vocab_size": 23, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2}
GPT2 = SIZES | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
BERT = SIZES | {"intermediate_size": 8, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
T5 = SIZES | {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 1, "dropout_rate": 0}


def build(name, settings):
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**settings)).train()


def text(padded=False):
    ids, inside = torch.randint(3, 23, (3, 7)), torch.arange(7) < torch.tensor([[7], [2], [5]])
    batch = {"input_ids": ids, "labels": ids.masked_fill(~inside, -100)}
    return batch | {"attention_mask": inside.long()} if padded else batch


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPT2LMHeadModel", GPT2),
        ("LlamaForCausalLM", LLAMA | {"attn_implementation": "eager"}),
        ("MistralForCausalLM", LLAMA | {"sliding_window": 3}),
        ("MixtralForCausalLM", LLAMA | {"num_local_experts": 4}),
        ("Phi3ForCausalLM", LLAMA | {"pad_token_id": 0}),
        ("OPTForCausalLM", SIZES | {"ffn_dim": 8, "dropout": 0}),
        ("BertForMaskedLM", BERT),
        ("T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0}),
    ],
)
def test_family(name, settings, padded):
    export_and_compare(build(name, settings), text(padded))


def test_rotary_rates_that_grow_with_the_sequence():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = build(
        "LlamaForCausalLM", LLAMA | {"max_position_embeddings": 4, "rope_parameters": rope}
    )
    export_and_compare(model, text())


def test_vision():
    model = build("ViTForImageClassification", BERT | {"image_size": 8, "patch_size": 4})
    batch = {"pixel_values": torch.randn(3, 3, 8, 8), "labels": torch.tensor([0, 1, 1])}
    export_and_compare(model, batch)


@pytest.mark.parametrize("variant", ["cache", "no cache", "checkpointing", "padded"])
def test_llama_has_no_dense_mask_and_no_repeated_heads(variant):
    model = build("LlamaForCausalLM", LLAMA | {"use_cache": variant == "cache"})
    if variant == "checkpointing":
        model.gradient_checkpointing_enable()
    step = export_and_compare(model, text(variant == "padded"))
    layers = step.find("hyperplan.attention.default")
    assert len(layers) == 2
    for op in layers:
        assert ("mask = none, causal = true" in op.text) == (variant != "padded")
        assert "(tensor<3x4x7x4xf32>, tensor<3x2x7x4xf32>, tensor<3x2x7x4xf32>" in op.text
    assert len(step.find("hyperplan.rms_norm.default")) == 5
