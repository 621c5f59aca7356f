"""Tokenizers read from GGUF files, against their original folders and against llama.cpp."""

import dataclasses
import functools
import json
import random
import shutil
import unicodedata

import llama_cpp_programs
import pytest
from converted_tokenizers import (
    JSON,
    MODELS,
    RECIPES,
    convert_vocabulary,
    drop_keys,
    make_folder,
    read_metadata,
    run_tool,
    write_metadata,
)
from llama_cpp_source import vocabulary_file
from test_tokenizer import (
    GPT2,
    PHRASES,
    SMOLLM2,
    SPACES,
    assert_agrees,
    gguf_folder,
    hub_folder,
    mixed_texts,
    spellings_of,
)
from tiny_tokenizers import CORPUS, STYLES, edit_json
from tokenizers import Tokenizer
from transformers import AutoTokenizer

# Tiny vocabularies learn from the kind of text that they are tested on.
MIXED = CORPUS + mixed_texts(150, ["x"], seed=3)
WITHOUT_CUTS = ["gemma4", "granite-embed-multi-311m"]


@pytest.fixture(scope="module")
def tool(build_dir):
    return functools.partial(run_tool, build_dir, "tokenize_tool")


def encode(tool, model, texts, **options):
    answers = tool("encode", model, lines=[{"text": text, **options} for text in texts])
    return [answer["ids"] for answer in answers]


def assert_same_ids(tool, model, reference, texts, special=(False, True)):
    for is_added in special:
        ours = encode(tool, model, texts, add_special_tokens=is_added)
        for text, ids in zip(texts, ours, strict=True):
            assert ids == reference.encode(text, add_special_tokens=is_added).ids, ascii(text)


def original(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def assert_saves_for_transformers(tool, model, folder, texts):
    [assets] = tool("assets", model)
    tool("save", model, folder, lines=[assets["templates"]])
    saved = AutoTokenizer.from_pretrained(folder)
    assert len(saved) == assets["size"]
    assert saved.special_tokens_map == assets["named_tokens"]
    assert tool("assets", folder) == [assets]
    assert_agrees(tool, model, saved.backend_tokenizer, texts)
    return saved


@pytest.mark.parametrize("family", MODELS)
def test_converted_file_gives_the_originals_ids(tool, tmp_path, family):
    model = convert_vocabulary(tmp_path, make_folder(tmp_path, family, size=900, corpus=MIXED))
    reference = original(tmp_path)
    texts = mixed_texts(300, spellings_of(reference), seed=family)
    assert_same_ids(tool, model, reference, texts)
    [assets] = tool("assets", model)
    assert assets["size"] == reference.get_vocab_size()
    assert assets["templates"] == {"default": STYLES[family].template}
    assert_saves_for_transformers(tool, model, tmp_path / "saved", texts)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "gemma2", "gemma4", "phi3"])
def test_a_users_text_spells_no_special_token(tool, tmp_path, family):
    model = convert_vocabulary(tmp_path, make_folder(tmp_path, family))
    reference = original(tmp_path)
    special = [t.content for t in reference.get_added_tokens_decoder().values() if t.special]
    text = "a " + " b".join(special)
    reference.encode_special_tokens = True
    literal = [[0, len(text.encode())]]
    assert encode(tool, model, [text], literal=literal) == [
        reference.encode(text, add_special_tokens=False).ids
    ]


@pytest.mark.parametrize(
    ("family", "pre"),
    [("llama2", None), ("mistral", None), *(("gemma3", name) for name in WITHOUT_CUTS)],
)
def test_file_converted_from_tokenizer_json_alone(tool, tmp_path, family, pre):
    """It has no scores, or has merges, and [INST] is not marked."""
    make_folder(tmp_path, family, size=900, corpus=MIXED, files=JSON)
    reference = original(tmp_path)
    texts = mixed_texts(300, spellings_of(reference))
    assert_same_ids(tool, convert_vocabulary(tmp_path, pre), reference, texts)


@pytest.mark.parametrize("family", ["llama", "llama2", "qwen2", "gemma2", "gemma4", "phi3", "glm4"])
def test_saved_folder_converts_again(tool, build_dir, tmp_path, family):
    """As a model does that is trained in full from a GGUF file, and then exported."""
    model = convert_vocabulary(tmp_path, make_folder(tmp_path, family, size=900, corpus=MIXED))
    saved = tmp_path / "saved"
    tool("save", model, saved, lines=[{"default": "x"}])
    shutil.copy(tmp_path / "config.json", saved)
    [again] = run_tool(build_dir, "vocabulary_tool", saved, 900, lines=[RECIPES[family]])
    reference = original(tmp_path)
    model = write_metadata(tmp_path / "again.gguf", again["metadata"])
    assert_same_ids(tool, model, reference, mixed_texts(200, spellings_of(reference)))


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
def test_real_tokenizer_through_the_converter(tool, tmp_path, name):
    reference = original(hub_folder(name))
    model = convert_vocabulary(hub_folder(name), output=tmp_path / "model.gguf")
    assert_agrees(tool, model, reference, mixed_texts(1000, spellings_of(reference)))


@pytest.mark.parametrize(
    "name",
    [
        *["llama-spm", "llama-bpe", "qwen2", "qwen35", "gemma-4", "phi-3", "gpt-2"],
        *["starcoder", "refact", "command-r", "mpt", "deepseek-coder", "deepseek-llm"],
    ],
)
def test_llama_cpps_own_cases(tool, name):
    model = vocabulary_file(name)
    texts = model.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = model.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, ids, line in zip(texts, encode(tool, model, texts), lines, strict=False):
        # That file's ids leave out the NFC which the model's own tokenizer has.
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):
            assert ids == list(map(int, line.split())), ascii(text)


def llama_tokenize(model, text, folder):
    (folder / "text").write_bytes(text.encode())
    flags = ["--ids", "--no-escape", "--log-disable", "--file", folder / "text"]
    return json.loads(llama_cpp_programs.run("llama-tokenize", "--model", model, *flags))


def long_text(words, count):
    rng = random.Random(4)
    text = "".join(rng.choice(SPACES) + rng.choice(words) for _ in range(count))
    return unicodedata.normalize("NFC", text)


@pytest.mark.parametrize("name", ["llama-spm", "phi-3"])
def test_real_pieces_against_llama_cpp(tool, tmp_path, name):
    words = [*PHRASES.split(), "<s>", "</s>", "<|user|>", "<|end|>", "<|endoftext|>"]
    text = long_text(words, 3000) + "".join("a" + " " * size for size in range(70))
    theirs = llama_tokenize(vocabulary_file(name), text, tmp_path)
    assert encode(tool, vocabulary_file(name), [text], add_special_tokens=True) == [theirs]

    # The same vocabulary as the converter writes it from a tokenizer.json.
    metadata = read_metadata(vocabulary_file(name))
    metadata["tokenizer.ggml.scores"][1] = [-1000.0] * len(metadata["tokenizer.ggml.tokens"][1])
    unscored = write_metadata(tmp_path / "unscored.gguf", metadata)
    assert encode(tool, unscored, [text], add_special_tokens=True) == [theirs]


def test_real_pieces_against_transformers_and_saved(tool, tmp_path):
    reference = original(gguf_folder("llama-spm"))
    texts = mixed_texts(1000, ["<s>", "</s>"])
    assert_same_ids(tool, vocabulary_file("llama-spm"), reference, texts)
    assert_saves_for_transformers(tool, vocabulary_file("llama-spm"), tmp_path, texts[:200])


def test_every_pre_tokenizer_against_llama_cpp(tool, tmp_path):
    words = [word for word in PHRASES.split() if word != "it'ſ"]  # llama.cpp folds no long s.
    text = long_text(words, 1000)
    # For these names it knows case only in ASCII, and its programs take marks for no letters.
    simple = [word for word in words if word.isascii() or (word.isalnum() and word == word.lower())]
    by_case = ["tekken", "pixtral", "gpt-4o", "llama4", "minimax-m2"]
    texts = dict.fromkeys(by_case, long_text(simple, 1000))
    # It joins digits that this model's own tokenizer keeps apart, and has no merges for.
    texts["deepseek-llm"] = "".join(letter for letter in text if not letter.isnumeric())
    style = dataclasses.replace(STYLES["llama"], begin=[])
    make_folder(tmp_path, "llama", style, size=1500, corpus=[text, texts["tekken"]])
    metadata = read_metadata(convert_vocabulary(tmp_path, "unheard-of"))
    del metadata["tokenizer.ggml.add_bos_token"]
    # Without some merges, their tokens come only from names that ignore the merges.
    del metadata["tokenizer.ggml.merges"][1][::9]

    complaint = tool("assets", tmp_path / "vocabulary.gguf", status=2)
    assert "'tokenizer.ggml.pre' is \"unheard-of\", which is not supported" in complaint
    names = set(complaint.strip().split("Supported are: ")[1].split(", "))
    assert len(names) > 20
    results = {}
    for name in sorted(names - set(WITHOUT_CUTS)):
        model = write_metadata(tmp_path / "pre.gguf", metadata | {"tokenizer.ggml.pre": [8, name]})
        [ours] = encode(tool, model, [texts.get(name, text)], add_special_tokens=True)
        results[name] = ours, llama_tokenize(model, texts.get(name, text), tmp_path)
    # The tokenizers behind these names ignore the merges. llama.cpp does not for the first, and for
    # the second only in releases after that of the programs.
    for name in ("smaug-bpe", "glm4"):
        assert results.pop(name)[0] == results["llama-bpe"][1][1:]
    assert results.pop("pixtral")[0] == results["tekken"][1]  # As in those releases too.
    assert [name for name, (ours, theirs) in results.items() if ours != theirs] == []
    assert len({tuple(ours) for ours, _ in results.values()}) == 11


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", ["<|eot_id|>", "<|end_of_text|>"]),
        ("llama2", ["</s>"]),
        ("qwen2", ["<|im_end|>", "<|endoftext|>", "<|fim_pad|>"]),
        # Not the HTML tag </s>, nor the byte that has the id which the converter always writes.
        ("gemma", ["<eos>", "<end_of_turn>"]),
        ("gemma4", ["<eos>", "<turn|>"]),
        ("phi3", ["<|endoftext|>", "</s>", "<|end|>"]),
        ("glm4", ["<|endoftext|>", "<|user|>"]),
    ],
)
def test_end_tokens(tool, tmp_path, family, expected):
    name = make_folder(tmp_path, family)
    if family == "glm4":
        edit_json(tmp_path / "tokenizer_config.json", eos_token="<|endoftext|>")
    [ends] = tool("ends", convert_vocabulary(tmp_path, name))
    assert [original(tmp_path).id_to_token(token) for token in ends] == expected


def test_an_ordinary_token_that_the_config_names_stays_ordinary(tool, tmp_path):
    name = make_folder(tmp_path, "smollm2")
    reference = original(tmp_path)
    edit_json(tmp_path / "config.json", bos_token_id=reference.token_to_id("t"))
    drop_keys(tmp_path / "tokenizer_config.json", "bos_token")
    model = convert_vocabulary(tmp_path, name)
    saved = assert_saves_for_transformers(tool, model, tmp_path / "saved", CORPUS)
    assert saved.encode(CORPUS[0]) == reference.encode(CORPUS[0]).ids


def test_named_templates(tool):
    metadata = read_metadata(vocabulary_file("command-r"))
    [assets] = tool("assets", vocabulary_file("command-r"))
    assert assets["templates"] == {
        "default": metadata["tokenizer.chat_template"][1],
        "rag": metadata["tokenizer.chat_template.rag"][1],
        "tool_use": metadata["tokenizer.chat_template.tool_use"][1],
    }
