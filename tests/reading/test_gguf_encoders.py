"""Text encoders in llama.cpp's layout are read under ComfyUI's names."""

import base64
import json
import zipfile
from pathlib import Path

import pytest
import sentencepiece
import torch
from helpers import decoded, noise, relative_error, write_gguf
from llama_cpp_files import llama_file, t5_file

import weightpress as wp

CONVERTED = Path(__file__).parents[1] / "fixtures" / "llama_cpp" / "models.zip"
PROMPT = "<start_of_turn>The café's for statement\n iterates   over 12 items.<end_of_turn> 漢"


@pytest.fixture
def converted(tmp_path):
    """For each architecture, a folder with the source and with what llama.cpp made of it."""
    zipfile.ZipFile(CONVERTED).extractall(tmp_path)
    return tmp_path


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


@pytest.mark.parametrize(
    "name",
    ["llama", "mistral3", "qwen3", "gemma2", "gemma3", "gemma4", "qwen2vl", "qwen3vl", "qwen35"],
)
def test_a_file_from_llama_cpp_has_the_tensors_of_its_source(converted, name, small_chunks):
    source = wp.convert(wp.load(converted / name / "source"))
    expected = decoded(wp.save(source, converted / "source.safetensors").output)
    found = decoded(converted / name / "model-Q8_0.gguf")
    names = {key for key in expected | found if "." in key and not key.startswith("mtp.")}
    assert names - {"lm_head.weight"} <= found.keys() & expected.keys()
    for key in names & found.keys() & expected.keys():
        assert found[key].shape == expected[key].shape, key
        assert torch.allclose(found[key].float(), expected[key].float(), atol=0.003, rtol=0), key


def test_gemma_gets_a_tokenizer_that_works_like_its_own(converted):
    model = decoded(converted / "gemma3/model-Q8_0.gguf")["spiece_model"].numpy().tobytes()
    original = (converted / "gemma3/source/tokenizer.model").read_bytes()
    ours, theirs = (
        sentencepiece.SentencePieceProcessor(model_proto=proto, add_bos=True, add_eos=True)
        for proto in (model, original)
    )
    assert ours.encode(PROMPT) == theirs.encode(PROMPT)


def test_gemma_4_gets_a_tokenizer_that_works_like_its_own(converted):
    kind = pytest.importorskip("tokenizers").Tokenizer
    model = decoded(converted / "gemma4/model-Q8_0.gguf")["tokenizer_json"].numpy().tobytes()
    original = kind.from_file(str(converted / "gemma4/source/tokenizer.json"))
    expected = original.encode(f"<bos>{PROMPT}", add_special_tokens=False).ids
    assert kind.from_str(model.decode()).encode(f"<bos>{PROMPT}").ids == expected


@pytest.mark.parametrize(
    ("name", "is_joined"),
    [
        ("mmproj-Qwen2.5-VL-7B-Instruct-f16.gguf", True),
        ("Qwen2.5-VL-7B-Instruct.mmproj-BF16.GGUF", True),
        ("mmproj-F16.gguf", True),
        ("Qwen2.5-VL-7B-Instruct-abliterated-mmproj-F16.gguf", False),
    ],
)
def test_the_tower_is_found_by_its_name(converted, name, is_joined):
    folder = converted / "qwen2vl"
    path = (folder / "model-Q8_0.gguf").rename(folder / "Qwen2.5-VL-7B-Instruct-UD-Q4_K_XL.gguf")
    (folder / "mmproj-model-Q8_0.gguf").rename(folder / name)
    report = wp.save(wp.dequantize(wp.load(path)), dry_run=True)
    assert any(tensor.name.startswith("visual.") for tensor in report.tensors) == is_joined
    assert ("no vision tower" in str(report.to_dict()["warnings"])) != is_joined


def test_the_tower_of_another_architecture_is_not_joined(converted):
    (converted / "qwen2vl/mmproj-model-Q8_0.gguf").replace(
        converted / "qwen3vl/mmproj-model-Q8_0.gguf"
    )
    assert not [name for name in decoded(converted / "qwen3vl/model-Q8_0.gguf") if "visual" in name]


def test_the_tower_is_an_input(converted):
    encoder, tower = (
        converted / "qwen2vl/model-Q8_0.gguf",
        converted / "qwen2vl/mmproj-model-Q8_0.gguf",
    )
    with pytest.raises(wp.WeightpressError, match="input"):
        wp.save(wp.convert(wp.load(encoder)), tower, overwrite=True)
    tower.write_bytes(tower.read_bytes()[:-5000])
    with pytest.raises(wp.WeightpressError, match=r"mmproj-model.*not a whole GGUF"):
        wp.load(encoder)


def test_gemma_3_gets_the_rows_that_llama_cpp_leaves_out(tmp_path):
    tensors = {
        "token_embd.weight": (noise(262144, 32), "Q8_0"),
        "blk.0.ffn_up.weight": noise(4, 32),
    }
    table = decoded(write_gguf(tmp_path / "g.gguf", "gemma3", tensors))["model.embed_tokens.weight"]
    assert table.shape == (262208, 32) and not table[262144:].any()
    assert relative_error(table[:262144], tensors["token_embd.weight"][0]) < 0.01


def test_a_tower_beside_its_encoder_is_no_problem(converted):
    paths = sorted((converted / "qwen2vl").glob("*.gguf"))
    listing = wp.inspect(paths).to_dict()
    assert [one["problems"] for one in listing["files"]] == [[], []]
    assert listing["bytes"] == sum(path.stat().st_size for path in paths)
