"""Every op in the training step of the common model families has a rule."""

import re

import pytest
import torch
import transformers
from rule_harness import table_targets

import hyperplan

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 23, "intermediate_size": 24}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 4}
VISION = SIZES | {"intermediate_size": 24, "image_size": 8, "patch_size": 4}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
WHISPER = {"vocab_size": 23, "d_model": 16, "num_mel_bins": 4, "max_source_positions": 5} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 4), ("ffn_dim", 8)]
}
LLAVA = {
    "text_config": DECODER | {"model_type": "llama"},
    "vision_config": VISION | {"model_type": "clip_vision_model"},
    "image_token_index": 22,
    "vision_feature_layer": -1,
}

IDS = torch.tensor([[22, 22, 22, 22, 3, 4, 5]] * 2)
WORDS = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS), "labels": IDS}
PIXELS = {"pixel_values": torch.ones(2, 3, 8, 8)}
IMAGES = PIXELS | {"labels": torch.tensor([0, 1])}
SPEECH = {"input_features": torch.ones(2, 4, 10), "labels": IDS}

FAMILIES = {
    "GPT2LMHeadModel": (TEXT, WORDS),
    "LlamaForCausalLM": (DECODER, WORDS),
    "Qwen3ForCausalLM": (DECODER, WORDS),
    "Gemma3ForCausalLM": (DECODER | {"sliding_window": 3, "final_logit_softcapping": 9.0}, WORDS),
    "BertForMaskedLM": (TEXT, WORDS),
    "T5ForConditionalGeneration": (TEXT | TOKENS | {"d_ff": 8, "num_decoder_layers": 1}, WORDS),
    "ViTForImageClassification": (VISION, IMAGES),
    "WhisperForConditionalGeneration": (WHISPER | TOKENS, SPEECH),
    "LlavaForConditionalGeneration": (LLAVA, WORDS | PIXELS),
    "ResNetForImageClassification": ({"hidden_sizes": [8, 16], "depths": [1, 1]}, IMAGES),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_every_op_has_a_rule(name, tmp_path):
    settings, batch = FAMILIES[name]
    model_class = getattr(transformers, name)
    hyperplan.export(model_class(model_class.config_class(**settings)).train(), batch, tmp_path)
    targets = set(re.findall(r'hp\.aten "(.+?)"', (tmp_path / "model.mlir").read_text()))
    assert any("backward" in target for target in targets)
    assert targets - set(table_targets()) == set()
