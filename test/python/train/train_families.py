"""Tiny, unmodified transformers models. Importing that library takes seconds, so it waits."""

import torch

IGNORED = -100
ROWS, LENGTH, VOCABULARY, WIDTH = 4, 16, 37, 32

SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = SIZES | {"intermediate_size": 64}
TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LLAMA = ENCODER | TEXT | {"num_key_value_heads": 2, "head_dim": 8}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
PATCHES = {"image_size": 8, "patch_size": 4}


def build(name, batch, settings):
    import transformers

    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**settings))
    model.batch = batch
    return model


def tokens(length=LENGTH):
    return torch.randint(4, VOCABULARY, (ROWS, length))


def text(step):
    ids = tokens()
    return {"input_ids": ids, "labels": ids.clone()}


def padded_text(step):
    ids, inside = tokens(), torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (ROWS, 1))
    return {"input_ids": ids, "attention_mask": inside.long(), "labels": ids.where(inside, IGNORED)}


def images(step):
    return {"pixel_values": torch.randn(ROWS, 3, 8, 8), "labels": torch.randint(2, (ROWS,))}


def gpt2_with_dropout():
    return build("GPT2LMHeadModel", text, SIZES | TEXT | {"n_positions": LENGTH})


def gpt2():
    rates = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return build("GPT2LMHeadModel", text, SIZES | TEXT | rates | {"n_positions": LENGTH})


def llama():
    return build("LlamaForCausalLM", padded_text, LLAMA)


def qwen3():
    return build("Qwen3ForCausalLM", text, LLAMA | {"tie_word_embeddings": True})


def gemma3():
    window = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
    settings = LLAMA | window | {"num_key_value_heads": 1, "query_pre_attn_scalar": 8}
    return build("Gemma3ForCausalLM", text, settings)


def bert():
    settings = ENCODER | TEXT | NO_DROPOUT | {"max_position_embeddings": LENGTH}
    return build("BertForMaskedLM", padded_text, settings)


def t5():
    def batch(step):
        return padded_text(step) | {"labels": tokens(8)}

    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 64, "num_heads": 4, "num_layers": 1}
    settings = sizes | TEXT | {"dropout_rate": 0.0, "decoder_start_token_id": 0}
    return build("T5ForConditionalGeneration", batch, settings)


def vit():
    return build("ViTForImageClassification", images, ENCODER | NO_DROPOUT | PATCHES)


def whisper():
    def batch(step):
        return {"input_features": torch.randn(ROWS, 6, 2 * LENGTH), "labels": tokens(8)}

    settings = TEXT | {"d_model": WIDTH, "num_mel_bins": 6, "decoder_start_token_id": 1}
    settings |= {"max_source_positions": LENGTH, "max_target_positions": 8}
    for side in ("encoder", "decoder"):
        settings |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 64}
    return build("WhisperForConditionalGeneration", batch, settings)


def llava():
    image_token, patches = 3, 4

    def batch(step):
        offsets = torch.arange(LENGTH) - torch.randint(LENGTH - patches, (ROWS, 1))
        is_image = (offsets >= 0) & (offsets < patches)
        ids = tokens().masked_fill(is_image, image_token)
        labels = ids.masked_fill(is_image, IGNORED)
        return images(step) | {"input_ids": ids, "labels": labels}

    settings = {
        "vision_config": ENCODER | PATCHES | {"model_type": "clip_vision_model"},
        "text_config": LLAMA | {"model_type": "llama", "num_hidden_layers": 1},
        "image_token_index": image_token,
    }
    return build("LlavaForConditionalGeneration", batch, settings)


def resnet():
    def batch(step):
        return images(step) | {"pixel_values": torch.randn(ROWS, 3, 24, 24)}

    settings = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    return build("ResNetForImageClassification", batch, settings)
