import os

import pytest
import torch

# No test may reach the network, here or in the commands that it starts.
os.environ["HF_HUB_OFFLINE"] = "1"

WORDS = ["the", "a", "quick", "brown", "fox", "jumps", "over", "lazy", "dog", "naïve"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def command(capfd):
    """Runs hp-export or hp-tokenize in this process. Gives its status and its standard error."""
    from hyperplan.commands import export, tokenize

    def run(name, *words):
        capfd.readouterr()
        main = {"hp-export": export.main, "hp-tokenize": tokenize.main}[name]
        return main([str(word) for word in words], "0"), capfd.readouterr().err

    return run


@pytest.fixture(scope="session")
def tokenizer():
    """Byte-level, like GPT-2's, so that every character of the text shows in the tokens."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    special = {f"{role}_token": f"<{role}>" for role in ("eos", "mask", "cls", "sep")}
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(
        [" ".join(WORDS)] * 2, 300, special_tokens=list(special.values()), show_progress=False
    )
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, **special)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, tokenizer):
    """A small GPT-2 as the Hub would hold it, in bfloat16."""
    from transformers import GPT2Config, GPT2LMHeadModel

    folder = tmp_path_factory.mktemp("checkpoint")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16}
    config = GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **sizes)
    GPT2LMHeadModel(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
