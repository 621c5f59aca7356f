"""Runs llama.cpp's converters in this process, which has already paid for importing torch."""

import contextlib
import importlib
import sys
from unittest import mock

from llama_cpp_source import llama_cpp_source


def load(module):
    """A module of llama.cpp's tree, such as "gguf": the converters need that copy of it."""
    for folder in (llama_cpp_source(), llama_cpp_source() / "gguf-py"):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    return importlib.import_module(module)


def _with_published_layer_types(load_settings):
    """transformers renames Qwen4's attention layers, and the converter then takes them for none."""

    def load_as_published(*arguments, **options):
        settings = load_settings(*arguments, **options)
        if "indexed_attention" in (kinds := settings.get("layer_types") or []):
            settings["layer_types"] = [kind.replace("indexed_", "full_") for kind in kinds]
        return settings

    return staticmethod(load_as_published)


def convert(folder, output, outtype="auto", pre=None, flags=(), *, drafts=False, joins=True):
    """convert_hf_to_gguf.py. It knows BPE vocabularies by a hash, so a tiny one needs `pre`.

    Without `drafts` it is as with --no-mtp, a flag that would outlast the call. Without `joins`
    it leaves dense Qwen3.5's layers apart, as it did in earlier releases.
    """
    argv = ["convert", str(folder), "--outfile", str(output), "--outtype", outtype, *flags]
    text_model = load("conversion.base").TextModel
    named = mock.patch.object(text_model, "get_vocab_base_pre", return_value=pre)
    base = load("conversion.base").ModelBase
    apart = mock.patch.object(load("conversion.qwen").Qwen3_5TextModel, "_SHARED_INPUT_MERGES", ())
    with (
        contextlib.nullcontext() if joins else apart,
        mock.patch.object(sys, "argv", argv),
        mock.patch.object(base, "no_mtp", not drafts),
        mock.patch.object(base, "load_hparams", _with_published_layer_types(base.load_hparams)),
        named if pre else contextlib.nullcontext(),
    ):
        load("convert_hf_to_gguf").main()
    return output
