"""Tiny trained tokenizers in each family's style, with the files that its models come with."""

import io
import json
from dataclasses import dataclass, field, replace

import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.trainers import BpeTrainer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

# Runs of spaces, digits and contractions, so that merges reach across any cut that is left out.
CORPUS = [
    "the user asks a question and the assistant answers it; the system says what to think",
    "the model   doesn't know that it's 2024 or 1024, and we've 100 more in the other one",
    "The quick brown fox is in there, and then the international tokenization is done.",
    "    return the answer  # 42, 420, 4200 => the end...",
    "é é 中文 中文",
]

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
THREE_DIGITS = _WORDS + r"\p{N}{1,3}" + _REST
ONE_DIGIT = _WORDS + r"\p{N}" + _REST


def _template(before, after, start="", assistant="assistant"):
    """`before` opens a turn, with ROLE for its role."""
    role = "{{ '" + assistant + "' if m.role == 'assistant' else m.role }}"
    turn = before.replace("ROLE", role) + "{{ m.content }}" + after
    prompt = before.replace("ROLE", assistant)
    return (
        f"{start}{{% for m in messages %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


_CHATML = _template("<|im_start|>ROLE\n", "<|im_end|>\n")
_INSTRUCTIONS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{{ ' ' + m.content + eos_token }}{% else %}[INST] {{ m.content }} [/INST]{% endif %}"
    "{% endfor %}"
)


@dataclass
class Style:
    template: str
    # tokenizer_config.json, but for the added tokens and the template.
    config: dict
    # Special tokens at the start of the vocabulary, and after its end.
    first: list = field(default_factory=list)
    last: list = field(default_factory=list)
    # Added tokens that are not special, likewise.
    plain_first: list = field(default_factory=list)
    plain_last: list = field(default_factory=list)
    # What the post-processor puts before a text.
    begin: list = field(default_factory=list)
    # Byte-level styles: llama.cpp's name, and the cuts: "words", "digits" or a regular expression.
    pre: str | None = None
    cuts: str | None = None
    ignore_merges: bool = False
    nfc: bool = False
    # SentencePiece styles: "prepend", a Metaspace scheme, or None for no space before a text.
    space: str | None = None
    rstrip: list = field(default_factory=list)
    files: tuple = ("tokenizer.json", "tokenizer.model")


def _config(name, **tokens):
    return {"tokenizer_class": name} | {f"{role}_token": text for role, text in tokens.items()}


_FAST = "PreTrainedTokenizerFast"
_IM = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_LLAMA2 = _config("LlamaTokenizer", bos="<s>", eos="</s>", unk="<unk>", add_bos=True, add_eos=False)
_GEMMA = _config("GemmaTokenizer", bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", add_bos=True)
_GEMMA_FIRST = ["<pad>", "<eos>", "<bos>", "<unk>"]
_PHI = ["<|assistant|>", "<|placeholder1|>", "<|system|>", "<|end|>", "<|user|>"]
_GLM = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"]

STYLES = {
    "llama": Style(
        _template(
            "<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>", start="{{ bos_token }}"
        ),
        _config(_FAST, bos="<|begin_of_text|>", eos="<|eot_id|>")
        | {"clean_up_tokenization_spaces": True},
        last=[
            *["<|begin_of_text|>", "<|end_of_text|>"],
            *["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        ],
        begin=["<|begin_of_text|>"],
        pre="llama-bpe",
        cuts=THREE_DIGITS,
        ignore_merges=True,
    ),
    "llama2": Style(
        _INSTRUCTIONS, _LLAMA2, first=["<unk>", "<s>", "</s>"], begin=["<s>"], space="prepend"
    ),
    "mistral": Style(
        _INSTRUCTIONS,
        _LLAMA2 | {"add_prefix_space": True, "legacy": False},
        first=["<unk>", "<s>", "</s>", "[INST]", "[/INST]"],
        begin=["<s>"],
        space="first",
    ),
    "smollm2": Style(
        _CHATML,
        _config("GPT2Tokenizer", bos="<|im_start|>", eos="<|im_end|>", pad="<|im_end|>")
        | {"add_prefix_space": False},
        first=_IM,
        pre="smollm",
        cuts="digits",
    ),
    "smollm3": Style(
        _CHATML,
        _config(_FAST, bos=None, eos="<|im_end|>", pad="<|im_end|>"),
        last=["<|begin_of_text|>", "<|im_start|>", "<|im_end|>"],
        plain_last=["<think>", "</think>"],
        pre="llama-bpe",
        cuts=THREE_DIGITS,
        ignore_merges=True,
    ),
    "qwen2": Style(
        _CHATML,
        _config("Qwen2Tokenizer", bos=None, eos="<|im_end|>", pad="<|endoftext|>", add_bos=False),
        last=_IM,
        plain_last=["<tool_call>", "<|fim_pad|>"],
        pre="qwen2",
        cuts=ONE_DIGIT,
        nfc=True,
    ),
    "gpt2": Style(_CHATML, _config("GPT2Tokenizer"), last=_IM, pre="gpt-2", cuts="words"),
    "glm4": Style(
        _template("<|ROLE|>\n", "", start="[gMASK]<sop>"),
        _config(_FAST, eos="<|user|>", pad="<|endoftext|>"),
        last=_GLM,
        begin=["[gMASK]", "<sop>"],
        pre="glm4",
        cuts=THREE_DIGITS,
        ignore_merges=True,
    ),
    "phi3": Style(
        _template("<|ROLE|>\n", "<|end|>\n"),
        _LLAMA2 | {"eos_token": "<|endoftext|>", "add_bos_token": False, "legacy": False},
        first=["<unk>", "<s>", "</s>"],
        last=["<|endoftext|>", *_PHI],
        space="prepend",
        rstrip=["</s>", *_PHI],
    ),
    "gemma": Style(
        _template("<start_of_turn>ROLE\n", "<end_of_turn>\n", "{{ bos_token }}", "model"),
        _GEMMA | {"additional_special_tokens": ["<start_of_turn>", "<end_of_turn>"]},
        first=[*_GEMMA_FIRST, "<start_of_turn>", "<end_of_turn>"],
        plain_first=["<mask>", "<unused0>", "\n", "\n\n", "▁▁", "▁▁▁", "</s>"],
        begin=["<bos>"],
    ),
    "gemma4": Style(
        _template("<|turn>ROLE\n", "<turn|>\n", "{{ bos_token }}", "model"),
        _GEMMA | {"sot_token": "<|turn>", "eot_token": "<turn|>", "stc_token": "<|tool_call>"},
        first=[*_GEMMA_FIRST, "<mask>", "<|tool_call>", "<|turn>", "<turn|>"],
        begin=["<bos>"],
        files=("tokenizer.json",),
    ),
}
STYLES |= {"qwen3": STYLES["qwen2"], "gemma2": STYLES["gemma"], "gemma3": STYLES["gemma"]}


def _recut(family, name, **changes):
    return replace(STYLES[family], pre=name, cuts=GGUF_PRE_TOKENIZER_SPLITS[name], **changes)


STYLES |= {
    "mixtral": STYLES["mistral"],
    "deepseek": STYLES["llama"],
    "glm4_moe": replace(STYLES["glm4"], last=[*_GLM, "<|observation|>"]),
    "gpt_oss": _recut("smollm3", "gpt-4o", ignore_merges=False),
    "llama4": _recut("llama", "llama4", ignore_merges=False),
    "minimax_m2": _recut("smollm3", "minimax-m2", ignore_merges=False, nfc=True),
    "qwen3_5": _recut("qwen2", "qwen35"),
    "qwen4": _recut("qwen2", "qwen35"),
}


def train_pieces(style, size, corpus=CORPUS, **options):
    """A SentencePiece model of at most `size` pieces. `options` go to its trainer."""
    places = {}
    for role, texts in {"unk": "<unk>", "bos": "<s> <bos>", "eos": "</s> <eos>"}.items():
        text = next(text for text in texts.split() if text in style.first)
        places |= {f"{role}_id": style.first.index(text), f"{role}_piece": text}
    file = io.BytesIO()
    settings = {
        "model_type": "bpe",
        "vocab_size": size,
        "hard_vocab_limit": False,
        "byte_fallback": True,
        "character_coverage": 0.98,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "add_dummy_prefix": style.space is not None,
        "control_symbols": [text for text in style.first if text not in places.values()],
        "user_defined_symbols": style.plain_first,
        "num_threads": 1,
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus), model_writer=file, **settings | places | options
    )
    return sentencepiece_model_pb2.ModelProto.FromString(file.getvalue())


def _from_pieces(style, proto):
    vocabulary = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    merges = generate_merges(vocabulary, {piece.piece: piece.score for piece in proto.pieces})
    model = models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if style.space is None:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    elif style.space == "prepend":
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=style.space, split=False)
    strip = [decoders.Strip(" ", left=1)] if style.space else []
    tokenizer.decoder = decoders.Sequence(steps + strip)
    return tokenizer


def _train_bytes(style, size, corpus):
    tokenizer = Tokenizer(models.BPE(ignore_merges=style.ignore_merges))
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = BpeTrainer(
        vocab_size=size,
        special_tokens=style.first,
        initial_alphabet=pre.ByteLevel.alphabet(),
        max_token_length=6,
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    last = pre.ByteLevel(add_prefix_space=False, use_regex=style.cuts in ("words", "digits"))
    if style.cuts == "words":
        tokenizer.pre_tokenizer = last
    elif style.cuts == "digits":
        tokenizer.pre_tokenizer = pre.Sequence([pre.Digits(individual_digits=True), last])
    else:
        tokenizer.pre_tokenizer = pre.Sequence([pre.Split(Regex(style.cuts), "isolated"), last])
    if style.nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _finish(tokenizer, style):
    for text in style.first + style.plain_first + style.last + style.plain_last:
        special = text in style.first + style.last
        token = AddedToken(text, special=special, normalized=False, rstrip=text in style.rstrip)
        tokenizer.add_tokens([token])
    steps = [processors.ByteLevel(trim_offsets=False)] if style.cuts else []
    if style.begin or not steps:
        ids = [(text, tokenizer.token_to_id(text)) for text in style.begin]
        single = [*style.begin, "$A"]
        pair = single + [f"{text}:1" for text in [*style.begin, "$B"]]
        steps.append(processors.TemplateProcessing(single, pair, ids))
    tokenizer.post_processor = steps[0] if len(steps) == 1 else processors.Sequence(steps)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_tokenizer(folder, family, *, files=None, corpus=CORPUS, **options):
    """Adds a tokenizer and a chat template to a model's folder, and returns `pre` for `convert`.

    `family` is a Style, or begins with a key of STYLES. `files` picks among tokenizer.json and
    tokenizer.model, and `options` go to SentencePiece's trainer. The tokenizer leaves three of the
    model's ids unused where the converter pads. The configs get its begin and end tokens.
    """
    style = family
    if isinstance(family, str):
        style = STYLES[max((name for name in STYLES if family.startswith(name)), key=len)]
    files = files or style.files
    config = json.loads((folder / "config.json").read_text())
    is_padded = bool(style.cuts) or "tokenizer.model" in files
    size = config.get("text_config", config)["vocab_size"] - (3 if is_padded else 0)
    size -= len(style.last + style.plain_last)
    if style.cuts:
        tokenizer = _train_bytes(style, size, corpus)
    else:
        proto = train_pieces(style, size, corpus, **options)
        while not is_padded and len(proto.pieces) < size:
            proto.pieces.add(piece=f"<filler{len(proto.pieces)}>", score=-1e6)
        tokenizer = _from_pieces(style, proto)
        if "tokenizer.model" in files:
            (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    _finish(tokenizer, style)
    if "tokenizer.json" in files:
        tokenizer.save(str(folder / "tokenizer.json"))

    added = {i: token.__getstate__() for i, token in tokenizer.get_added_tokens_decoder().items()}
    settings = style.config | {"added_tokens_decoder": added, "chat_template": style.template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if later := {text: tokenizer.token_to_id(text) for text in style.last + style.plain_last}:
        (folder / "added_tokens.json").write_text(json.dumps(later))
    ids = {
        f"{name}_id": tokenizer.token_to_id(style.config.get(name) or (style.first + style.last)[0])
        for name in ("bos_token", "eos_token")
    }
    for name in ("config.json", "generation_config.json"):
        if (folder / name).exists():
            edit_json(folder / name, **ids)
    return style.pre
