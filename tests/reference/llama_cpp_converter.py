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


def convert(folder, output, outtype="auto", pre=None, flags=()):
    """convert_hf_to_gguf.py. It knows BPE vocabularies by a hash, so a tiny one needs `pre`."""
    argv = ["convert", str(folder), "--outfile", str(output), "--outtype", outtype, *flags]
    text_model = load("conversion.base").TextModel
    named = mock.patch.object(text_model, "get_vocab_base_pre", return_value=pre)
    with mock.patch.object(sys, "argv", argv), named if pre else contextlib.nullcontext():
        load("convert_hf_to_gguf").main()
    return output
