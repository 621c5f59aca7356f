"""Folders with a tokenizer.model and no tokenizer.json, against transformers."""

import dataclasses
import functools
import json

import pytest
import sentencepiece
from converted_tokenizers import PIECES, drop_keys, make_folder, read_metadata, run_tool
from llama_cpp_source import vocabulary_file
from test_tokenizer import assert_reads_as_transformers, mixed_texts, write_files
from tiny_tokenizers import CORPUS, STYLES, edit_json, train_pieces

MIXED = CORPUS + mixed_texts(150, ["x"], seed=3)


@pytest.fixture(scope="module")
def tool(build_dir):
    return functools.partial(run_tool, build_dir, "tokenize_tool")


def check(tool, folder):
    """It reads as in transformers, and so does the folder that Graft saves from it."""
    first = assert_reads_as_transformers(tool, folder)
    tool("save", folder, folder / "saved", lines=[{"default": "new"}])
    saved = assert_reads_as_transformers(tool, folder / "saved")
    assert saved.special_tokens_map == first.special_tokens_map
    texts = mixed_texts(200, list(first.get_added_vocab()))
    assert saved(texts).input_ids == first(texts).input_ids


@pytest.mark.parametrize("family", ["llama2", "mistral", "gemma", "gemma3", "phi3"])
def test_each_family(tool, tmp_path, family):
    make_folder(tmp_path, family, size=900, corpus=MIXED, files=PIECES)
    check(tool, tmp_path)


# Llama has a class of its own in transformers, and Mistral takes the generic one.
BOTH_CLASSES = pytest.mark.parametrize("family", ["llama2", "mistral"])
STYLE = dataclasses.replace(
    STYLES["mistral"],
    config=STYLES["llama2"].config,
    plain_first=["<user>", "a+b", "▁▁"],
    last=["<|late|>"],
    plain_last=["two words"],
)
CONFIGS = {
    "legacy": {"legacy": True},
    "not-legacy": {"legacy": False},
    "no-prefix": {"add_prefix_space": False},
    "ends": {"add_bos_token": False, "add_eos_token": True},
    "no-begin-token": {"bos_token": None},
    "extra": {"additional_special_tokens": ["<extra>"], "pad_token": "<pad>"},
    "renamed": {"added_tokens_decoder": {"3": {"content": "<other>", "special": True}}},
    "normalized": {"added_tokens_decoder": {"900": {"content": "the", "normalized": True}}},
}


@BOTH_CLASSES
@pytest.mark.parametrize("name", CONFIGS)
def test_config(tool, tmp_path, family, name):
    make_folder(tmp_path, family, STYLE, size=900, corpus=MIXED, files=PIECES)
    edit_json(tmp_path / "tokenizer_config.json", **CONFIGS[name])
    check(tool, tmp_path)


@BOTH_CLASSES
@pytest.mark.parametrize("files", ["older", "none"])
def test_without_added_tokens_decoder(tool, tmp_path, family, files):
    make_folder(tmp_path, family, STYLE, size=900, corpus=MIXED, files=PIECES)
    if files == "older":
        drop_keys(tmp_path / "tokenizer_config.json", "added_tokens_decoder")
        write_files(tmp_path, {"special_tokens_map.json": {"eos_token": "<|late|>"}})
    else:
        (tmp_path / "tokenizer_config.json").unlink()
        (tmp_path / "added_tokens.json").unlink()
    check(tool, tmp_path)


@BOTH_CLASSES
@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    "option", ["remove_extra_whitespaces", "add_dummy_prefix", "byte_fallback"]
)
def test_trainers_options(tool, tmp_path, family, legacy, option):
    flipped = {option: option == "remove_extra_whitespaces"}
    make_folder(tmp_path, family, size=900, corpus=MIXED, files=PIECES, **flipped)
    edit_json(tmp_path / "tokenizer_config.json", legacy=legacy)
    check(tool, tmp_path)


def test_real_pieces_give_the_ids_of_sentencepiece(tool, tmp_path):
    """Llama 2's pieces, whose scores are not in the order of their ids."""
    metadata = read_metadata(vocabulary_file("llama-spm"))
    proto = train_pieces(STYLES["llama2"], 300)
    del proto.pieces[:]
    columns = [metadata[f"tokenizer.ggml.{key}"][1] for key in ("tokens", "scores", "token_type")]
    for piece, score, kind in zip(*columns, strict=True):
        proto.pieces.add(piece=piece, score=score, type=kind)
    (tmp_path / "tokenizer.model").write_bytes(proto.SerializeToString())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    assert_reads_as_transformers(tool, tmp_path)

    reference = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    texts = mixed_texts(500, ["x"])
    answers = tool("encode", tmp_path, lines=[{"text": text} for text in texts])
    assert [answer["ids"] for answer in answers] == reference.encode(texts, num_threads=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "unigram"}, "Unigram models are not supported"),
        ({"model_type": "char"}, "character models are not supported"),
        ({"normalization_rule_name": "nmt_nfkc"}, "rule 'nmt_nfkc' is not supported"),
        ({"treat_whitespace_as_suffix": True}, "treat_whitespace_as_suffix is not supported"),
    ],
)
def test_refuses_by_name(tool, tmp_path, options, cause):
    make_folder(tmp_path, "mistral", files=PIECES, **options)
    complaint = tool("assets", tmp_path, status=2)
    assert "tokenizer.model: " in complaint
    assert cause in complaint
