"""The `tokenizer.*` keys written for a folder, against those of llama.cpp's converter."""

import dataclasses
import json
import shutil

import pytest
from converted_tokenizers import (
    JSON,
    MODELS,
    PIECES,
    RECIPES,
    convert_vocabulary,
    drop_keys,
    make_folder,
    read_metadata,
    run_tool,
)
from llama_cpp_programs import llama_server
from test_tokenizer import GPT2, SMOLLM2, begin_token_processor, hub_folder, write_files
from tiny_tokenizers import ONE_DIGIT, STYLES, THREE_DIGITS, edit_json
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, processors
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS


@pytest.fixture(scope="module")
def written(build_dir):
    def run(folder, family, status=0):
        size = json.loads((folder / "config.json").read_text())["vocab_size"]
        output = run_tool(
            build_dir, "vocabulary_tool", folder, size, lines=[RECIPES[family]], status=status
        )
        return output if status else output[0]

    return run


@pytest.fixture
def compare(written, tmp_path):
    """Returns Graft's warnings as one text. It must differ in the `mended` keys, and only there."""

    def run(family, name, folder=tmp_path, mended=()):
        metadata = read_metadata(convert_vocabulary(folder, name, tmp_path / "theirs.gguf"))
        theirs = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
        theirs.get("tokenizer.chat_templates", [0, []])[1].sort()  # They come from a set.
        ours = written(folder, family)
        keys = theirs.keys() | ours["metadata"].keys()
        differing = {key for key in keys if ours["metadata"].get(key) != theirs.get(key)}
        assert {key.rpartition(".")[2] for key in differing} == set(mended)
        return "\n".join(ours["warnings"])

    return run


def edit_tokenizer(folder, added=(), **parts):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("family", MODELS)
def test_each_family(compare, tmp_path, family):
    warnings = compare(family, make_folder(tmp_path, family))
    assert ("rstrip" in warnings) if family == "phi3" else (warnings == "")


@pytest.mark.parametrize("family", ["llama2", "mistral", "gemma", "gemma3", "phi3"])
def test_tokenizer_model_alone(compare, tmp_path, family):
    compare(family, make_folder(tmp_path, family, files=PIECES))


@pytest.mark.parametrize("family", ["llama2", "mistral"])
def test_tokenizer_json_alone_gives_its_ids_in_llama_cpp(export, source, tmp_path, family):
    """The converter gives no scores, leaves added tokens unmarked and does not pad."""
    style = dataclasses.replace(STYLES[family], last=["<|a|>", "<b>"], plain_last=["<c>"])
    make_folder(tmp_path / "model", family, style, files=JSON)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    folder = shutil.copytree(source("llama", vocab_size=len(tokenizer) + 9).folder, tmp_path / "m")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tmp_path / "model" / name, folder)
    texts = ["the quick answer is in the question", "[INST]", "<|a|>", "<b>", "<c>"]
    with llama_server(export(folder, "gguf").output, tmp_path) as server:
        for text in texts:
            ids = server.ask("/tokenize", {"content": text})["tokens"]
            assert ids == tokenizer.encode(text, add_special_tokens=False), text


def test_pieces_that_normalize(compare, tmp_path):
    make_folder(tmp_path, "llama2", files=PIECES, normalization_rule_name="nmt_nfkc")
    assert "does not normalize text" in compare("llama2", None)


def test_pieces_written_with_merges(compare, tmp_path):
    make_folder(tmp_path, "gemma3", files=JSON)
    assert compare("gemma3", "gemma4") == ""


def test_byte_level_tokenizer_in_a_family_of_pieces(compare, tmp_path):
    style = dataclasses.replace(STYLES["gpt2"], cuts=THREE_DIGITS, pre="dbrx")
    name = make_folder(tmp_path, "phi3", style)
    cut = pre.Split(Regex(THREE_DIGITS), "removed", invert=True)
    edit_tokenizer(tmp_path, pre_tokenizer=pre.Sequence([cut, pre.ByteLevel(False, True, False)]))
    compare("phi3", name)


@pytest.mark.parametrize(("name", "family"), [(SMOLLM2, "smollm2"), (GPT2, "gpt2")])
def test_real_tokenizer_with_the_converters_own_hash(compare, tmp_path, name, family):
    folder = tmp_path / "model"
    shutil.copytree(hub_folder(name), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    assert compare(family, None, folder) == ""


@pytest.mark.parametrize(("family", "size"), [("llama2", 32016), ("llama", 49152)])
def test_sizes_that_the_converter_knows(compare, tmp_path, family, size):
    compare(family, make_folder(tmp_path, family, size=size))


@pytest.mark.parametrize("family", ["llama2", "phi3", "gemma2"])
def test_model_smaller_than_its_pieces(compare, tmp_path, family):
    make_folder(tmp_path, family)
    if family == "phi3":  # Whose converter stops at any token beyond the model.
        drop_keys(tmp_path / "tokenizer_config.json", "added_tokens_decoder")
    else:
        edit_json(tmp_path / "config.json", vocab_size=300, pad_token_id=300)
        write_files(tmp_path, {"added_tokens.json": {"<late>": 300, "<a▁b>": 299}})
    compare(family, None)


@pytest.mark.parametrize("family", ["llama", "smollm2", "qwen2", "llama2", "gemma4"])
def test_added_tokens_of_every_kind(compare, tmp_path, family):
    name = make_folder(tmp_path, family, **({"files": JSON} if family == "llama2" else {}))
    texts = ["<｜a▁b｜>", "<|plain|>", "<unused1>", "x▁y", "two words", "Ġspelt"]
    added = [AddedToken(text, normalized=False) for text in texts]
    added += [AddedToken("ĠĠkept", normalized=True), AddedToken("<l>", lstrip=True, special=True)]
    edit_tokenizer(tmp_path, added)
    edit_json(tmp_path / "config.json", vocab_size=500)
    drop_keys(tmp_path / "tokenizer_config.json", "added_tokens_decoder")
    edit_json(tmp_path / "tokenizer_config.json", mask_token="two words", sep_token="<new>")
    mended = () if name else ("tokens", "scores", "token_type")
    assert "1 added tokens, such as '<l>'" in compare(family, name, mended=mended)


TWO = [("<|im_start|>", 1), ("<|endoftext|>", 0)]
POST_PROCESSORS = {
    "none": None,
    "begin": begin_token_processor("<|im_start|>", 1),
    "other-begin": begin_token_processor("<|endoftext|>", 0),
    "other-end": processors.TemplateProcessing(
        "<|im_start|> $A <|endoftext|>", "<|im_start|> $A <|endoftext|> $B <|endoftext|>", TWO
    ),
    "separator": processors.TemplateProcessing("$A", "$A <|im_end|> $B", [("<|im_end|>", 2)]),
}


@pytest.mark.parametrize("name", POST_PROCESSORS)
@pytest.mark.parametrize("config", ["flags", "unnamed", "objects", "missing"])
def test_special_tokens(compare, tmp_path, name, config):
    make_folder(tmp_path, "smollm2")
    edit_tokenizer(tmp_path, post_processor=POST_PROCESSORS[name])
    edit_json(tmp_path / "config.json", bos_token_id=5, eos_token_id=[2, 6], pad_token_id=9999)
    path = tmp_path / "tokenizer_config.json"
    if config == "flags":
        edit_json(path, add_bos_token=False, add_eos_token=True, add_pad_token=True)
    elif config == "unnamed":
        drop_keys(path, "bos_token", "pad_token", "tokenizer_class")
    elif config == "objects":
        edit_json(path, bos_token={"__type": "AddedToken", "content": "<|im_start|>"})
    else:
        path.unlink()
    compare("smollm2", "smollm")


def test_begin_token_that_llama_cpp_would_add(compare, written, tmp_path):
    name = make_folder(tmp_path, "smollm3")
    edit_tokenizer(tmp_path, post_processor=None)
    assert compare("smollm3", name, mended=["add_bos_token"]) == ""
    assert written(tmp_path, "smollm3")["metadata"]["tokenizer.ggml.add_bos_token"] == [7, False]


NAMED = [{"name": name, "template": name * 2} for name in ("tool-usé", "rag", "default")]
TEMPLATES = {
    "files": {"chat_template.jinja": "a\r\nb\n", "additional_chat_templates/tool_use.jinja": "c"},
    "named": {"tokenizer_config.json": {"chat_template": NAMED}},
    "no-default": {"tokenizer_config.json": {"chat_template": NAMED[:2]}},
    "none": {"tokenizer_config.json": {"chat_template": None}},
    "two-places": {"chat_template.json": {"chat_template": "other"}},
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates(compare, tmp_path, name):
    make_folder(tmp_path, "llama")
    write_files(tmp_path, TEMPLATES[name])
    # There the converter takes another than transformers does.
    mended = ["chat_template"] if name == "two-places" else []
    assert compare("llama", "llama-bpe", mended=mended) == ""


def split(pattern, behavior="isolated"):
    last = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return {"pre_tokenizer": pre.Sequence([pre.Split(Regex(pattern), behavior), last])}


@pytest.mark.parametrize("name", ["tekken", "qwen35", "gpt-4o", "qwen2"])
def test_pre_tokenizer_is_named_by_its_definition(written, tmp_path, name):
    make_folder(tmp_path, "gpt2")
    edit_tokenizer(tmp_path, **split(GGUF_PRE_TOKENIZER_SPLITS[name]))
    if name == "tekken":  # Which ignores merges.
        model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
        edit_json(tmp_path / "tokenizer.json", model=model | {"ignore_merges": True})
    assert written(tmp_path, "gpt2")["metadata"]["tokenizer.ggml.pre"] == [8, name]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (split(r"\p{L}+|\p{N}{2}"), r'it cuts text at ["\\p{L}+|\\p{N}{2}"]'),
        (split(ONE_DIGIT, "merged_with_next"), "MergedWithNext"),
        ({"normalizer": normalizers.NFKC()}, 'its normalizer has the step {"type":"NFKC"}'),
        ({"pre_tokenizer": pre.ByteLevel(add_prefix_space=True)}, '"add_prefix_space":true'),
        ({"pre_tokenizer": pre.Sequence([pre.Digits(), pre.ByteLevel(False)])}, "Digits"),
        ({"pre_tokenizer": None}, "must either spell bytes"),
    ],
)
def test_refuses_a_pre_tokenizer_without_an_equal(written, tmp_path, parts, cause):
    make_folder(tmp_path, "gpt2")
    edit_tokenizer(tmp_path, **parts)
    complaint = written(tmp_path, "gpt2", status=2)
    assert "tokenizer.json: no pre-tokenizer of llama.cpp" in complaint
    assert cause in complaint


def test_ignore_merges_must_agree_where_it_has_an_effect(written, tmp_path):
    make_folder(tmp_path, "qwen2", dataclasses.replace(STYLES["qwen2"], ignore_merges=True))
    assert written(tmp_path, "qwen2")["metadata"]["tokenizer.ggml.pre"] == [8, "qwen2"]
    model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    token = "".join(model["merges"].pop())
    edit_json(tmp_path / "tokenizer.json", model=model)
    assert f"changes the ids of '{token}'" in written(tmp_path, "qwen2", status=2)


def test_refuses_tokens_that_the_model_has_no_rows_for(written, tmp_path):
    make_folder(tmp_path, "llama")
    size = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).token_to_id("<|eot_id|>")
    edit_json(tmp_path / "config.json", vocab_size=size)
    assert "remove '<|eot_id|>'" in written(tmp_path, "llama", status=2)


def test_refuses_a_folder_without_the_file_it_needs(written, tmp_path):
    make_folder(tmp_path, "gemma4", files=PIECES)
    assert "lacks the tokenizer.json" in written(tmp_path, "gemma4", status=2)
