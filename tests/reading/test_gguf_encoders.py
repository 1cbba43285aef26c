"""Text encoders in llama.cpp's layout are read under ComfyUI's names."""

import base64
import json

import pytest
import sentencepiece
import torch
from helpers import decoded, noise, write_gguf
from llama_cpp_files import llama_file, t5_file

import weightpress as wp


def assert_reads_as(path, expected):
    found = decoded(path)
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], torch.tensor(expected[name])) for name in found)


@pytest.mark.parametrize("inputs", [("wi_0", "wi_1"), ("wi",)])
def test_t5(tmp_path, inputs):
    assert_reads_as(*t5_file(tmp_path / "t5.gguf", inputs))


@pytest.mark.parametrize(
    ("architecture", "heads"),
    [("llama", (32, 8)), ("llama", (16, 4)), ("qwen2vl", (32, 8)), ("qwen3", (32, 8))],
)
def test_language_models(tmp_path, architecture, heads, small_chunks):
    assert_reads_as(*llama_file(tmp_path / "model.gguf", architecture, *heads))


def test_an_unknown_architecture_keeps_its_names_and_says_so(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "mamba", {"blk.0.ssm_in.weight": noise(8, 32)})
    report = wp.save(wp.dequantize(wp.load(path)))
    assert "cannot translate" in str(report.to_dict()["warnings"])


def test_umt5_gets_a_tokenizer_that_sentencepiece_runs(tmp_path):
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁ab", "▁a", "b", "é"]
    types = [3, 3, 2, 1, 1, 1, 1, 1] + [1] * 40000
    pieces += [f"x{number}" for number in range(40000)]

    def add_fields(writer):
        writer.add_tokenizer_model("t5")
        writer.add_token_list(pieces)
        writer.add_token_scores([0.0, 0.0, 0.0, -1.0, -9.0, -2.0, -2.0, -3.0] + [-5.0] * 40000)
        writer.add_token_types(types)

    path, _ = t5_file(tmp_path / "umt5.gguf", add_fields=add_fields)
    model = decoded(path)["spiece_model"].numpy().tobytes()
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert tokenizer.encode("ab  é x7?") == [5, 6, 3, 7, 3, 15, 2]
    assert tokenizer.eos_id() == 1


def test_mistral_gets_its_tekken_tokenizer(tmp_path):
    def add_fields(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("tekken")
        writer.add_token_list(["<unk>", "<s>", "Ā", "Ġa", "Ã©"])
        writer.add_token_types([3, 3, 1, 1, 1])

    path, _ = llama_file(tmp_path / "mistral.gguf", add_fields=add_fields)
    tekken = json.loads(decoded(path)["tekken_model"].numpy().tobytes())
    spelled = [base64.b64decode(token["token_bytes"]) for token in tekken["vocab"]]
    assert spelled == [b"\0", b" a", "é".encode()]
    assert [token["token_str"] for token in tekken["special_tokens"]] == ["<unk>", "<s>"]
