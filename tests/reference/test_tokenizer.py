"""Token ids and decoded text against `tokenizers`; tokenizer folders against transformers."""

import json
import random
import shutil
import subprocess
import unicodedata
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from llama_cpp_source import CACHE, VERSION, VOCABULARIES, locked_cache, vocabulary_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.trainers import BpeTrainer
from transformers import AutoTokenizer
from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

PHRASES = """
the The THE quick brown fox international tokenization don't I'LL we've it'ſ HTTPServer
def f(x): return x**2 a[i]+=1; </div> //path/to {"k":[1,2]} != => ... #include __init__
café Ångström naïve Straße İstanbul tiếng Việt ǅ ΟΔΟΣ
привет שָׁלוֹם مَرْحَبًا हिन्दी ภาษาไทย
中文 你好，世界。 日本語です カタカナ がぎ 한국어 값 𠮷野家 ｶﾞ Ｆｕｌｌ ﬁ ㈱ ™ Å ﷺ
😀 👩‍👩‍👧‍👦 🇯🇵 👍🏽 ❤️ 0 7 42 2024 3.14159 1,000,000 ٣٤ ½ ² Ⅷ ① ▁ ▁▁ Ġ <0x41> <| |> �
"""
WORDS = [
    *PHRASES.split(),
    *["q\u0307\u0323", "\u0301", "\u0338", "가\u11a7", "\0", "\x04", "\x7f", "\xad", "\U0010ffff"],
]
SPACES = [
    *["", "", "", " ", " ", " ", " ", " ", "  ", "   ", " " * 9, " " * 33],
    *["\n", "\n\n", "\r\n", "\t", " \n ", "\n    "],
]
ODD_SPACES = "\v\f\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u205f\u3000\ufeff"


def random_character(rng):
    """One that Unicode 3.2 had. Those of the last few versions may differ; see the docs."""
    while True:
        character = chr(rng.randrange(rng.choice([0x80, 0x800, 0x3400, 0x10000, 0x1D800])))
        if unicodedata.ucd_3_2_0.category(character) not in ("Cn", "Cs"):
            return character


def mixed_texts(count, spellings, seed=0):
    rng = random.Random(seed)
    kinds = [
        lambda: rng.choice(WORDS),
        lambda: unicodedata.normalize("NFD", rng.choice(WORDS)),
        lambda: rng.choice(WORDS)[0] * rng.randrange(2, 12),
        lambda: "".join(random_character(rng) for _ in range(3)),
        lambda: rng.choice(ODD_SPACES),
        lambda: rng.choice(spellings),
        lambda: rng.choice(spellings)[:-1],
    ]
    weights = [12, 2, 1, 2, 2, 3, 1]
    return [
        "".join(rng.choice(SPACES) + kind() for kind in rng.choices(kinds, weights, k=length))
        + rng.choice(SPACES)
        for length in rng.choices(range(9), k=count)
    ]


def spellings_of(reference):
    return [token.content for token in reference.get_added_tokens_decoder().values()][:30]


@pytest.fixture(scope="module")
def tool(build_dir):
    def run(*arguments, lines=()):
        output = subprocess.run(
            [build_dir / "tests" / "tokenize_tool", *arguments],
            input="\n".join(map(json.dumps, lines)).encode(),
            stdout=subprocess.PIPE,
            check=True,
        ).stdout
        return [json.loads(line) for line in output.splitlines()]

    return run


def assert_agrees(tool, folder, reference, texts, literal=False):
    """Every other text gets the post-processor, and every fourth has random ids decoded."""
    rng = random.Random(1)
    size = reference.get_vocab_size()
    # skip_special_tokens misses a special token whose spelling the normalizer changes.
    special = {i for i, token in reference.get_added_tokens_decoder().items() if token.special}
    reference.encode_special_tokens = literal
    requests, expected = [], []
    for index, text in enumerate(texts):
        request = {"text": text, "add_special_tokens": index % 2 == 1}
        if literal:
            request["literal"] = [[0, len(text.encode())]]
        encoded = ids = reference.encode(text, add_special_tokens=index % 2 == 1).ids
        if index % 4 == 3:
            pool = [*ids[:20], rng.randrange(size), rng.randrange(260), size + 1]
            ids = request["ids"] = rng.choices(pool, k=8)
        decoded = reference.decode(ids, skip_special_tokens=False)
        requests.append(request)
        expected.append(
            {
                "ids": encoded,
                "decoded": decoded,
                "streamed": decoded,
                "without_special": reference.decode([i for i in ids if i not in special]),
            }
        )
    answers = tool("encode", folder, lines=requests)
    for request, ours, theirs in zip(requests, answers, expected, strict=True):
        assert ours == theirs, ascii(request)[:1000]


def hub_folder(name):
    for file in ["config.json", "generation_config.json", "tokenizer_config.json"]:
        hf_hub_download(name, file)
    return Path(hf_hub_download(name, "tokenizer.json")).parent


def sentencepiece_normalizer():
    return normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])


def begin_token_processor(token, token_id):
    return processors.TemplateProcessing(f"{token} $A", special_tokens=[(token, token_id)])


def from_gguf(path):
    """A real vocabulary, in the pipeline that its family's tokenizer.json has."""
    architecture, fields, _ = get_gguf_tokenizer(str(path))
    tokenizer, _ = convert_gguf_tokenizer(architecture, fields)
    if path.stem.endswith("llama-spm"):
        tokenizer.normalizer = sentencepiece_normalizer()
        tokenizer.pre_tokenizer = None
        tokenizer.post_processor = begin_token_processor("<s>", 1)
    elif path.stem.endswith("llama-bpe"):
        tokenizer.model.ignore_merges = True
        tokenizer.post_processor = processors.Sequence(
            [processors.ByteLevel(), begin_token_processor("<|begin_of_text|>", 128000)]
        )
    elif path.stem.endswith("qwen2"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def gguf_folder(name):
    """Converting takes seconds, so the result is kept."""
    folder = CACHE / f"tokenizers-{VERSION}" / name
    source = vocabulary_file(name)
    with locked_cache():
        if not (folder / "tokenizer.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            from_gguf(source).save(str(folder / "unfinished"), pretty=False)
            (folder / "unfinished").replace(folder / "tokenizer.json")
    return folder


@pytest.mark.parametrize("name", [SMOLLM2, GPT2, *VOCABULARIES])
def test_real_tokenizer(tool, name):
    folder = hub_folder(name) if "/" in name else gguf_folder(name)
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = mixed_texts(10_000, spellings_of(reference))
    long_runs = [unit * 20_000 + "x" for unit in (" ", "\n ", "a", "A", "中", "7", "!")]
    assert_agrees(tool, folder, reference, texts + long_runs)


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
def test_literal_text_in_real_tokenizer(tool, name):
    folder = hub_folder(name)
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert_agrees(tool, folder, reference, mixed_texts(500, spellings_of(reference)), literal=True)


ADDED_TOKENS = [
    AddedToken("<s>", special=True),
    AddedToken("</s>", special=True, normalized=True),
    AddedToken("<s>>", normalized=False),
    AddedToken("[left]", special=True, lstrip=True),
    AddedToken("[right]", special=True, rstrip=True),
    AddedToken("[both]", lstrip=True, rstrip=True),
    AddedToken("fox", single_word=True),
    AddedToken("quick", single_word=True, normalized=False),
    AddedToken("e\u0301 中"),
    AddedToken("\n\n", normalized=False),
]


@cache
def trained_model(byte_level):
    """Trained on whole texts, so that its merges reach across any cut that is left out."""
    tokenizer = Tokenizer(models.BPE())
    texts = mixed_texts(600, ["<s>"], seed=2)
    if byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre.ByteLevel.alphabet()}
    else:
        texts += [text.replace(" ", "▁") for text in texts]
        # Without <0xF0>, most emoji are unknown even to a tokenizer with byte fallback.
        byte_tokens = [f"<0x{byte:02X}>" for byte in range(0xF0)]
        options = {"special_tokens": ["<unk>", *byte_tokens], "limit_alphabet": 120}
    tokenizer.train_from_iterator(texts, BpeTrainer(vocab_size=900, show_progress=False, **options))
    model = json.loads(tokenizer.to_str())["model"]
    # Dropping merges leaves tokens that only ignore_merges can reach.
    return model["vocab"], [tuple(pair) for i, pair in enumerate(model["merges"]) if i % 9 != 8]


def small_tokenizer(byte_level=False, model=None, **parts):
    tokenizer = Tokenizer(models.BPE(*trained_model(byte_level), **(model or {})))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.add_tokens(ADDED_TOKENS)
    return tokenizer


def byte_level(*steps, add_prefix_space=False, use_regex=False, **parts):
    last = pre.ByteLevel(add_prefix_space=add_prefix_space, use_regex=use_regex)
    parts |= {"pre_tokenizer": pre.Sequence([*steps, last]), "decoder": decoders.ByteLevel()}
    return {"byte_level": True, **parts}


def byte_fallback(strip=1, **parts):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return {
        "model": {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
        "decoder": decoders.Sequence([*steps, decoders.Strip(" ", left=strip)]),
        **parts,
    }


def pipelines():
    yield "llama2", byte_fallback(normalizer=sentencepiece_normalizer())
    yield (
        "gemma",
        byte_fallback(
            strip=0,
            normalizer=normalizers.Replace(" ", "▁"),
            pre_tokenizer=pre.Split(" ", "merged_with_previous"),
        ),
    )
    yield "mistral", byte_fallback(pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False))
    tekken = pre.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS["tekken"]), "isolated")
    yield "tekken", byte_level(tekken, model={"ignore_merges": True})
    yield "prefix-space", byte_level(pre.Digits(), add_prefix_space=True, use_regex=True)
    yield "punctuation", byte_level(pre.Punctuation("contiguous"), use_regex=True)
    yield "bare", {}
    yield "unknown", {"model": {"unk_token": "<unk>"}, "decoder": decoders.Fuse()}
    yield (
        "replace-regex",
        byte_fallback(strip=2, normalizer=normalizers.Replace(Regex(r"\s+$"), "_")),
    )
    yield (
        "start-removed",
        byte_fallback(
            normalizer=normalizers.Replace(Regex(r"\A +"), ""),
            pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False),
        ),
    )
    tokens = [("<s>", 1), ("</s>", 2)]
    template = processors.TemplateProcessing("<s> <s> $A </s>", special_tokens=tokens)
    yield "template", byte_level(post_processor=template)
    for form in ["NFC", "NFD", "NFKC", "NFKD"]:
        yield form, byte_level(normalizer=getattr(normalizers, form)())
    for scheme in ["always", "first", "never"]:
        for split in [False, True]:
            step = pre.Metaspace(prepend_scheme=scheme, split=split)
            yield (
                f"metaspace-{scheme}-{split}",
                {
                    "pre_tokenizer": pre.Sequence([pre.Digits(individual_digits=True), step]),
                    "decoder": decoders.Metaspace(prepend_scheme=scheme),
                },
            )
    behaviors = ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]
    for behavior in behaviors:
        for invert in [False, True]:
            for name, pattern in [("spaces", r"\s|[.\d]"), ("empty", r"[a-h\u00e9]*")]:
                step = pre.Split(Regex(pattern), behavior, invert)
                yield f"split-{behavior}-{invert}-{name}", byte_level(step, add_prefix_space=True)


PIPELINES = dict(pipelines())


@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(tool, tmp_path, name):
    small_tokenizer(**PIPELINES[name]).save(str(tmp_path / "tokenizer.json"))
    reference = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    texts = mixed_texts(300, spellings_of(reference), seed=name)
    assert_agrees(tool, tmp_path, reference, texts)
    assert_agrees(tool, tmp_path, reference, texts[:100], literal=True)


def assert_reads_as_transformers(tool, folder):
    reference = AutoTokenizer.from_pretrained(folder)
    [assets] = tool("assets", folder)
    templates = reference.chat_template or {}
    assert assets == {
        "size": len(reference),
        "named_tokens": reference.special_tokens_map,
        "eos": reference.eos_token_id,
        "templates": {"default": templates} if isinstance(templates, str) else templates,
    }
    backend = reference.backend_tokenizer
    assert_agrees(tool, folder, backend, mixed_texts(300, spellings_of(backend)))
    return reference


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


CONFIG = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
FOLDERS = {
    "declared-only-in-config": {
        "tokenizer_config.json": CONFIG
        | {
            "added_tokens_decoder": {
                "1000": {"content": "<late>", "special": False, "normalized": False},
                "999": {"content": "<early>", "special": True, "rstrip": True},
                "900": {"content": "<s>", "special": True, "lstrip": True},
            },
            "pad_token": "<pad>",
            "bos_token": {"__type": "AddedToken", "content": "<early>"},
            "image_token": "<image>",
            "additional_special_tokens": ["<extra>"],
            "chat_template": "in the config",
        },
        "special_tokens_map.json": {"eos_token": "<not read>"},
    },
    "older-files": {
        "tokenizer_config.json": CONFIG
        | {"chat_template": [{"name": name, "template": name} for name in ("default", "rag")]},
        "special_tokens_map.json": {"eos_token": {"content": "<end>"}, "unk_token": "<what>"},
        "added_tokens.json": {"<end>": 1001, "<plain>": 1000},
    },
    "add-bos-and-eos-flags": {
        "tokenizer_config.json": CONFIG
        | {"bos_token": "<s>", "add_bos_token": True, "add_eos_token": True, "chat_template": "x"},
        "chat_template.jinja": "in a file\n",
        "additional_chat_templates/tool_use.jinja": "with tools",
    },
}


@pytest.mark.parametrize("name", FOLDERS)
def test_folder_reads_and_saves_as_in_transformers(tool, tmp_path, name):
    small_tokenizer(**byte_level()).save(str(tmp_path / "tokenizer.json"))
    write_files(tmp_path, FOLDERS[name])
    original = assert_reads_as_transformers(tool, tmp_path)
    tool("save", tmp_path, tmp_path / "saved", lines=[{"default": "new"}])
    saved = assert_reads_as_transformers(tool, tmp_path / "saved")
    assert saved.get_vocab() == original.get_vocab()
    assert saved.special_tokens_map == original.special_tokens_map
    assert saved.chat_template == "new"


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
@pytest.mark.parametrize("is_full_model", [False, True])
def test_saved_folder_opens_in_transformers(tool, tmp_path, name, is_full_model):
    model = hub_folder(name)
    templates = {"default": "{{ messages[0].content }}{{ eos_token }}", "tool_use": "é"}
    tool("save", model, tmp_path, lines=[templates])
    if is_full_model:
        shutil.copy(model / "config.json", tmp_path)
    saved = assert_reads_as_transformers(tool, tmp_path)
    assert saved.chat_template == templates
    eos = {SMOLLM2: "<|im_end|>", GPT2: "<|endoftext|>"}[name]
    assert (
        saved.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a" + eos
    )
    assert list(saved("a")) == ["input_ids", "attention_mask"]
