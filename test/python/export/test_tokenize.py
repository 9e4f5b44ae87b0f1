"""hp-tokenize writes the tensors that the export declares."""

import json
import shutil

import pytest
import torch
import transformers
from exported_step import Step
from safetensors.torch import load_file
from torch import nn

import hyperplan
from hyperplan.text.reader import read_pieces, read_records

TEXT = "the quick brown fox\n\njumps  over a naïve dog.\n" * 9
LENGTH = 10


class Bigram(nn.Embedding):
    def forward(self, input_ids, labels, **_):
        return nn.functional.cross_entropy(super().forward(input_ids).mT, labels)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **batch):
        return self.inner(**batch)


class Relabelled(Bigram):
    def __init__(self, change):
        super().__init__(300, 300)
        self.change = change

    def forward(self, input_ids, labels):
        return super().forward(input_ids, self.change(labels))


@pytest.fixture(autouse=True)
def _in_a_folder_with_text(tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    monkeypatch.chdir(tmp_path)


def export(model, tokenizer, folder="model", names=("input_ids", "labels")):
    batch = dict.fromkeys(names, torch.zeros(2, LENGTH, dtype=torch.int64))
    hyperplan.export(model, batch, folder, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def causal(tmp_path_factory, checkpoint, tokenizer):
    folder = tmp_path_factory.mktemp("causal")
    export(transformers.GPT2LMHeadModel.from_pretrained(checkpoint), tokenizer, folder)
    return folder


def tokenize(command, folder, *words):
    status, said = command("hp-tokenize", folder, *words or ["text.txt"], "-o", "data.safetensors")
    assert status == 0, said
    data = load_file("data.safetensors")
    assert Step(folder).run({name: rows[:2] for name, rows in data.items()}).loss.isfinite()
    return data


def rows_of(ids, length=LENGTH):
    return torch.tensor(ids[: len(ids) // length * length]).view(-1, length)


def test_files_are_joined_and_cut_into_rows(command, causal, tokenizer, tmp_path):
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    data = tokenize(command, causal, "text.txt", "windows.txt", "--seq-len", LENGTH)
    ids = tokenizer.encode(TEXT)
    expected = rows_of([*ids, tokenizer.eos_token_id, *ids])
    torch.testing.assert_close(data, {"input_ids": expected, "labels": expected})


@pytest.mark.parametrize("block", [4, 5, 7, 64])
def test_blocks_change_no_token(block, tokenizer, tmp_path):
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    pieces = list(read_pieces(tmp_path / "windows.txt", block))
    assert max(map(len, pieces)) < 2 * block + 20
    assert [id_ for piece in pieces for id_ in tokenizer.encode(piece)] == tokenizer.encode(TEXT)


def test_text_without_spaces_is_streamed_too(tmp_path):
    (tmp_path / "dense.txt").write_text("語" * 200, encoding="utf-8")
    pieces = list(read_pieces(tmp_path / "dense.txt", 8))
    assert "".join(pieces) == "語" * 200
    assert len(pieces) > 4


@pytest.mark.parametrize("block", [1, 5, 1000])
@pytest.mark.parametrize("bad", [b"caf\xe9 au lait\n", b"\xc3", "wide".encode("utf-16-le")])
def test_the_line_that_is_not_utf8_is_named(bad, block, tmp_path):
    (tmp_path / "bad.txt").write_bytes("\ufeffé\r\n\r".encode() + bad)
    with pytest.raises(hyperplan.HyperPlanError, match=r"line 3 of '.*bad\.txt' is not UTF-8"):
        list(read_pieces(tmp_path / "bad.txt", block))


@pytest.mark.parametrize(
    ("name", "field", "flags", "end"),
    [
        ("a.jsonl", "text", [], "\n"),
        ("a.JSONL", "text", [], "\r"),
        ("a", "text", ["--format", "jsonl"], "\r\n"),
        ("a.txt", "body", ["--field", "body"], "\n"),
    ],
)
def test_json_lines_are_documents(name, field, flags, end, command, causal, tokenizer, tmp_path):
    texts = [TEXT, "", "a fox\u2028jumps\x85over", TEXT]
    lines = [json.dumps({"id": 7, field: text}, ensure_ascii=False) for text in texts]
    joined = "\n".join(["", lines[0], " \t", lines[1], "\ufeff" + lines[2], lines[3]])
    (tmp_path / name).write_text(joined, encoding="utf-8-sig", newline=end)
    ids = tokenizer.encode(tokenizer.eos_token.join(filter(None, texts)))
    assert torch.equal(tokenize(command, causal, name, *flags)["input_ids"], rows_of(ids))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "line 3 of 'bad.jsonl' is not JSON at column 10"),
        (b'["text"]', "line 3 of 'bad.jsonl' is JSON, but no object"),
        (b'{"body": "a"}', "line 3 of 'bad.jsonl' has no field 'text'; it has 'body'"),
        (b'{"text": null}', "'text' in line 3 of 'bad.jsonl' is null"),
        (b'{"text": "\\ud83d"}', "line 3 of 'bad.jsonl' has \\ud83d"),
        (b'{"text": "caf\xe9"}', "line 3 of 'bad.jsonl' is not UTF-8"),
        pytest.param(b"[" * 10**6, "line 3 of 'bad.jsonl' nests too deeply", id="deep"),
    ],
)
def test_the_record_that_cannot_be_read_is_named(line, cause, command, causal, tmp_path):
    (tmp_path / "bad.jsonl").write_bytes(b'{"text": "the fox"}\r\r' + line + b"\r\n")
    status, said = command("hp-tokenize", causal, "bad.jsonl", "-o", "data.safetensors")
    assert status == 1
    assert cause in said
    assert not (tmp_path / "data.safetensors").exists()


def test_a_long_document_is_tokenized_in_pieces(tmp_path):
    text = TEXT * 2000
    (tmp_path / "long.jsonl").write_text(json.dumps({"text": text}))
    [pieces] = map(list, read_records(tmp_path / "long.jsonl", "text"))
    assert "".join(pieces) == text
    assert len(pieces) > 2


def test_a_plain_model_gets_the_next_tokens_as_labels(command, tokenizer):
    export(Bigram(300, 300), tokenizer, names=("input_ids", "labels", "attention_mask"))
    data, ids = tokenize(command, "model"), tokenizer.encode(TEXT)
    assert torch.equal(data["input_ids"], rows_of(ids[:-1]))
    assert torch.equal(data["labels"], rows_of(ids[1:]))
    assert data["attention_mask"].all()


def from_transformers(name, **settings):
    model_class = getattr(transformers, name)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 300}
    return model_class(model_class.config_class(**sizes, **settings))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Wrapper(from_transformers("GPT2LMHeadModel")), "same"),
        (lambda: from_transformers("BartForCausalLM", decoder_layers=1), "next"),
        (lambda: Wrapper(from_transformers("BertForMaskedLM")), "masked"),
        (
            lambda: Wrapper(from_transformers("BartForConditionalGeneration", decoder_layers=1)),
            "continuation",
        ),
        (lambda: Relabelled(lambda labels: labels.roll(-1, 1)), "same"),
        (lambda: Relabelled(lambda labels: nn.functional.one_hot(labels, 300).mT.float()), "next"),
    ],
)
def test_the_labels_follow_what_the_model_does_with_them(make, expected, command, tokenizer):
    export(make(), tokenizer)
    status, said = command("hp-tokenize", "model", "text.txt", "-o", "data.safetensors")
    assert (status, f"labels: {expected} (" in said) == (0, True)


def test_the_labels_can_be_chosen(command, causal, tokenizer):
    data = tokenize(command, causal, "text.txt", "--labels", "next")
    assert torch.equal(data["labels"], rows_of(tokenizer.encode(TEXT)[1:]))


def test_labels_that_the_graph_does_not_show_are_not_guessed(command, tokenizer):
    export(Relabelled(lambda labels: labels[:, -1:].expand_as(labels)), tokenizer)
    status, said = command("hp-tokenize", "model", "text.txt", "-o", "data.safetensors")
    assert (status, "give --labels same" in said) == (1, True)


def test_an_encoder_gets_masked_tokens(command, tokenizer):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 300}
    export(transformers.BertForMaskedLM(transformers.BertConfig(**sizes)), tokenizer)
    data = tokenize(command, "model")
    hidden = data["input_ids"] == tokenizer.mask_token_id
    assert torch.equal(hidden, data["labels"] != -100)
    assert hidden.any(1).all()
    restored = torch.where(hidden, data["labels"], data["input_ids"])
    assert torch.equal(restored[:, 1:-1], rows_of(tokenizer.encode(TEXT), LENGTH - 2))
    assert (restored[:, [0, -1]] == torch.tensor(tokenizer.encode("<cls><sep>"))).all()


def test_an_encoder_and_decoder_get_the_text_that_follows(command, tokenizer):
    sizes = {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 300}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    export(transformers.T5ForConditionalGeneration(config), tokenizer)
    data, rows = tokenize(command, "model"), rows_of(tokenizer.encode(TEXT))
    torch.testing.assert_close(data, {"input_ids": rows[:-1], "labels": rows[1:]})


def test_less_than_a_batch_gets_a_warning(command, causal, tmp_path):
    (tmp_path / "short.txt").write_text("#" * (LENGTH + 1))
    status, said = command("hp-tokenize", causal, "short.txt", "-o", "data.safetensors")
    assert (status, "only 1 of a batch's 2 rows" in said) == (0, True)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("model text.txt --seq-len 12", "--seq-len is 12, but the model in 'model' was exported"),
        ("model short.txt", "the text has 2 tokens, and one row needs 10"),
        ("model text.txt absent.txt", "cannot read 'absent.txt'"),
        ("model text.txt -o text.txt", "would overwrite 'text.txt'"),
        ("model text.txt -o model/model.safetensors", "would overwrite"),
        ("model text.txt -o model", "'model' is a folder"),
        (". text.txt", "the folder that hp-export has written"),
        ("bare text.txt", "has no tokenizer"),
        ("pictures text.txt", "pixels (2x10xi64)"),
        ("narrow text.txt", "vocabulary has 50"),
    ],
)
def test_refusal(words, expected, command, causal, tokenizer, tmp_path):
    shutil.copytree(causal, "model")
    shutil.copytree(causal, "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    shutil.copytree(causal, "narrow")
    transformers.GPT2Config.from_pretrained(causal, vocab_size=50).save_pretrained("narrow")
    export(Bigram(3, 3), tokenizer, "pictures", ("input_ids", "labels", "pixels"))
    (tmp_path / "short.txt").write_text("the fox")
    status, said = command("hp-tokenize", "-o", "new/data.safetensors", *words.split())
    assert status == 1
    assert expected in said
    assert not (tmp_path / "new").exists()
