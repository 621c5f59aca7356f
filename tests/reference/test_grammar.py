"""Constrained decoding against `jsonschema`, `re`, and `regex`'s partial matches."""

import itertools
import json
import math
import re
import subprocess
from decimal import Decimal
from functools import cache

import pytest
import regex
from grammar_schemas import SCHEMAS, string
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, FormatChecker
from pydantic import AnyUrl, AwareDatetime, TypeAdapter
from test_tokenizer import gguf_folder
from tokenizers import Tokenizer, decoders, models
from transformers.convert_slow_tokenizer import bytes_to_unicode

# jsonschema checks these formats only with further packages.
FORMATS = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
FORMATS.checks("date-time")(TypeAdapter(AwareDatetime).validate_python)
FORMATS.checks("time")(lambda text: FORMATS.conforms(f"2000-01-01T{text}", "date-time"))
FORMATS.checks("uri")(TypeAdapter(AnyUrl).validate_python)


@pytest.fixture(scope="module")
def tool(build_dir):
    def run(*arguments, **request):
        command = [build_dir / "tests" / "grammar_tool", *arguments]
        text = json.dumps(request).encode()
        return json.loads(subprocess.check_output(command, input=text))

    return run


@pytest.fixture(scope="module")
def small_vocabulary(tmp_path_factory):
    """Every byte, and pieces that random bytes would seldom spell."""
    pieces = ["\\u", "\\ud83d", "\\ude0", "\\u002c", "\\u005B", '":', '",', '"}', "é", "😀", "99"]
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + pieces
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    file = tmp_path_factory.mktemp("vocabulary") / "tokenizer.json"
    tokenizer.save(str(file))
    return file


@cache
def token_bytes(file):
    """By id, without the special tokens."""
    description = json.loads(file.read_text())
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}

    def spell(token):
        if description["decoder"]["type"] == "ByteLevel":
            return bytes(map(byte_of.get, token))
        if re.fullmatch("<0x..>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    result = {i: spell(token) for token, i in description["model"]["vocab"].items()}
    for token in description["added_tokens"]:
        result[token["id"]] = b"" if token["special"] else spell(token["content"])
    return {i: spelling for i, spelling in result.items() if spelling}


def assert_walks_are_valid(tool, file, schema, count, validator=Draft202012Validator):
    declared = schema.get("properties", {}) if isinstance(schema, dict) else {}
    check = validator(schema, format_checker=FORMATS)
    for ids in tool("walk", file, schema=schema, count=count):
        text = b"".join(token_bytes(file)[i] for i in ids).decode()
        assert text == text.strip()
        value = json.loads(text)
        # Fails on a lone surrogate and on infinity.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        check.validate(value)
        if declared:
            keys = [key for key, _ in json.loads(text, object_pairs_hook=list)]
            assert all(keys.count(name) <= 1 for name in declared), text


@pytest.mark.parametrize("name", SCHEMAS)
def test_walks_are_valid(tool, small_vocabulary, name):
    assert_walks_are_valid(tool, small_vocabulary, SCHEMAS[name][0], 60)


@pytest.mark.parametrize("name", SCHEMAS)
def test_valid_values_match(tool, name):
    schema, values = SCHEMAS[name]
    for value in values:
        Draft202012Validator(schema, format_checker=FORMATS).validate(value)
    layouts = [{}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}]
    texts = [json.dumps(v, ensure_ascii=False, **layout) for v in values for layout in layouts]
    assert dict(zip(texts, tool("match", schema=schema, texts=texts), strict=True)) == (
        dict.fromkeys(texts, True)
    )


def test_older_drafts_and_openapi(tool, small_vocabulary):
    pair = {"type": "array", "items": [{"type": "null"}], "additionalItems": {"const": 2}}
    assert_walks_are_valid(tool, small_vocabulary, pair, 30, Draft7Validator)
    above = {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 2}
    assert_walks_are_valid(tool, small_vocabulary, above, 30, Draft4Validator)
    nullable = {"type": "integer", "format": "int32", "nullable": True}
    assert tool("match", schema=nullable, texts=["null", "1", '""']) == [True, True, False]


BOUNDS = [-(2**63), -100, -9.5, -0.001, 0, 0.1, 1, 19.99, 2**53 + 1, 1e19]


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(
    "keywords", [("minimum", "exclusiveMaximum"), ("exclusiveMinimum", "maximum")]
)
def test_bounds(tool, small_vocabulary, kind, keywords):
    integers = {math.floor(bound) + step for bound in BOUNDS for step in (-10, -1, 0, 1, 2)}
    texts = [str(value) for value in integers]
    if kind == "number":
        near = [
            math.nextafter(b, way) for b in BOUNDS if 0 < abs(b) < 1e9 for way in (-1e9, b, 1e9)
        ]
        # Beyond 2^53, a bound on numbers moves inwards to a double.
        texts = [text for text in texts if len(text) < 16] + [f"{Decimal(repr(x)):f}" for x in near]
    for low, high in [*zip(BOUNDS, BOUNDS[3:], strict=False), (-100, -9.5), (-100, 1e300)]:
        schema = {"type": kind, keywords[0]: low, keywords[1]: high}
        expected = {t: Draft202012Validator(schema).is_valid(json.loads(t)) for t in texts}
        assert dict(zip(texts, tool("match", schema=schema, texts=texts), strict=True)) == expected
        assert_walks_are_valid(tool, small_vocabulary, schema, 20)


def test_rounding_stays_within_an_exclusive_bound(tool):
    texts = ["0.9999999999999999", "0.99999999999999999"]
    expected = [float(text) < 1 for text in texts]
    assert tool("match", schema={"exclusiveMaximum": 1}, texts=texts) == expected == [True, False]


@pytest.mark.parametrize(
    "pattern",
    [
        *["ab", "^a|b$", "^$", "^(a|ab)*1?$", "^(?:a{2}|b{1,2}-){2,}$", "a.+?1", "^(a*)*b{0}$"],
        *[r"^[^a\d]\w[\s\S]$", r"^[a-b-]+\-\x31$", r"(?P<n>^\D|\u0062 )\S\W", "(^a|1)+(b$|)-"],
    ],
)
def test_patterns(tool, small_vocabulary, pattern):
    values = ["".join(word) for n in range(6) for word in itertools.product("ab1- ", repeat=n)]
    schema = string(pattern=pattern)
    ours = tool("match", schema=schema, texts=[json.dumps(value) for value in values])
    assert list(itertools.compress(values, ours)) == [v for v in values if re.search(pattern, v)]
    assert_walks_are_valid(tool, small_vocabulary, schema | {"maxLength": 9}, 20)


# A character of a JSON string, from RFC 8259 and RFC 3629.
CHARACTER = (
    rb"(?:[ !#-\[\]-\x7f]|[\xc2-\xdf]T|\xe0[\xa0-\xbf]T|[\xe1-\xec\xee\xef]TT|\xed[\x80-\x9f]T"
    rb'|\xf0[\x90-\xbf]TT|[\xf1-\xf3]TTT|\xf4[\x80-\x8f]TT|\\["\\/bfnrt]'
    rb"|\\u(?i:[0-9a-cef]HHH|d[0-7]HH|d[89ab]HH(?-i:\\u)d[c-f]HH))"
)
CHARACTER = CHARACTER.replace(b"T", rb"[\x80-\xbf]").replace(b"H", b"[0-9a-f]")
SPACE = rb"(?: |(?:\r?\n){1,2}[ \t]{0,48})?"
RECORD = {
    "properties": {
        "a": string(),
        "b": {"anyOf": [string(maxLength=2), {"const": "international"}]},
        "c": string(minLength=2, maxLength=5),
    },
    "required": ["a", "b", "c"],
}
RECORD_TEXTS = rb'\{_"a":_"C*",_"b":_"(?:C{0,2}|international)",_"c":_"C{2,5}"_\}'
RECORD_TEXTS = regex.compile(RECORD_TEXTS.replace(b"_", SPACE).replace(b"C", CHARACTER))


@pytest.mark.parametrize("name", ["qwen2", "llama-spm"])
def test_masks_on_a_real_vocabulary(tool, name):
    file = gguf_folder(name) / "tokenizer.json"
    tokens = token_bytes(file)
    id_of = {spelling: i for i, spelling in tokens.items()}
    end = Tokenizer.from_file(str(file)).get_vocab_size()
    pieces = [b'{"a":"', b"\xe4", b"\xb8\xad\\ud83d\\u", b'de00",', b'"b":"', b'","c":"x', b'x"}']
    steps = [[id_of[bytes([byte])] for byte in piece] for piece in pieces]
    masks = tool("masks", file, schema=RECORD, steps=steps)
    prefixes = itertools.accumulate(pieces, initial=b"")
    for prefix, mask in zip(prefixes, masks, strict=True):

        def may_follow(spelling, prefix=prefix):
            return RECORD_TEXTS.fullmatch(prefix + spelling, partial=True)

        first_bytes = {byte for byte in range(256) if may_follow(bytes([byte]))}
        expected = {i for i, s in tokens.items() if s[0] in first_bytes and may_follow(s)}
        if RECORD_TEXTS.fullmatch(prefix):
            expected.add(end)
        assert not {tokens.get(i) for i in expected ^ set(mask)}, prefix


def test_walks_on_a_real_vocabulary(tool):
    file = gguf_folder("llama-spm") / "tokenizer.json"
    assert_walks_are_valid(tool, file, SCHEMAS["pydantic"][0], 10)
