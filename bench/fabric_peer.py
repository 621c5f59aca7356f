"""fabric_peer.py MODEL ADAPTER FOLDER GGUF prints the seconds in which PEFT saves the adapter, and
those in which llama.cpp's converter, imported already, makes a file of it for llama-server."""

import contextlib
import importlib
import json
import runpy
import statistics
import sys
import time
from pathlib import Path

import peft
import transformers

ROUNDS = 7


def main() -> None:
    model, adapter, folder, output = sys.argv[1:]
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "reference"))
    source = importlib.import_module("llama_cpp_source").llama_cpp_source()
    sys.path += [str(source), str(source / "gguf-py")]
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    adapted = peft.PeftModel.from_pretrained(base, adapter)
    saving, converting = [], []
    for _ in range(ROUNDS):
        begun = time.perf_counter()
        adapted.save_pretrained(folder, save_embedding_layers=False)
        saved = time.perf_counter()
        sys.argv = ["convert", folder, "--base", model, "--outfile", output]
        with contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(str(source / "convert_lora_to_gguf.py"), run_name="__main__")
        saving.append(saved - begun)
        converting.append(time.perf_counter() - saved)
    print(json.dumps([statistics.median(saving), statistics.median(converting)]))


if __name__ == "__main__":
    main()
