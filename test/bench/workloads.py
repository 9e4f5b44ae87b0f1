"""The models that are timed. Each function gives the same module and global batch at every call."""

import torch

from decoder import Config, LanguageModel, next_token_batch


def language_model(config):
    torch.manual_seed(0)
    rows = torch.randint(config.vocabulary, (8, config.context + 1))
    return LanguageModel(config), next_token_batch(rows)


def small():
    return language_model(
        Config(
            vocabulary=2048, context=128, layers=4, width=128, mlp_width=384, heads=4, key_heads=2
        )
    )


def medium():
    return language_model(
        Config(
            vocabulary=8192, context=256, layers=6, width=512, mlp_width=1408, heads=8, key_heads=4
        )
    )


def gpt2():
    import transformers  # here, so that the other workloads' memory does not include it

    torch.manual_seed(0)
    config = transformers.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False)
    tokens = torch.randint(config.vocab_size, (4, 128))
    return transformers.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens.clone()}


WORKLOADS = {workload.__name__: workload for workload in (small, medium, gpt2)}
