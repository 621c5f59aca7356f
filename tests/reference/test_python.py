"""The Python API, against the command and the references."""

import concurrent.futures
import importlib
import json
import re
import signal
import subprocess
import sys
import textwrap
import threading

import datasets
import gguf_models
import numpy as np
import pandas as pd
import pytest
import tiny_models
import training_runs as runs
import transformers
from jupyter_client.manager import start_new_kernel

ROWS = [{"prompt": f"what is {n}?", "completion": "the answer " * (n + 1)} for n in range(6)]
OPTIONS = {"steps": 4, "batch_size": 2, "precision": "f32", "targets": ["q_proj", "up_proj"]}
FLAGS = ("--steps", 4, "--batch-size", 2, "--targets", "q_proj,up_proj")
# Those of a job that a launcher starts.
NOT_IN_PYTHON = re.compile(r"ranks|rank_timeout|shard.*|.*_parallel|.*gathers|use_orig.*|profile")


@pytest.fixture
def api(build_dir, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(build_dir / "python"))
    return importlib.import_module("graft")


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("qwen3", tokenizer=True)


@pytest.fixture
def own(job, model):
    return job(model, ROWS)


def transformed():
    stored = datasets.Dataset.from_dict({"n": range(len(ROWS))})
    return stored.with_transform(
        lambda batch: {key: [ROWS[n][key] for n in batch["n"]] for key in ROWS[0]}
    )


def with_classes():
    return datasets.Dataset.from_list(ROWS).class_encode_column("completion")


FORMS = {
    "list": lambda: ROWS,
    "generator": lambda: (row | {"weight": np.float32(1)} for row in ROWS),
    "dataset": lambda: datasets.Dataset.from_list(ROWS[::-1]).select(range(5, -1, -1)),
    "transformed": transformed,
    "streamed": lambda: with_classes().to_iterable_dataset(),
    "frame": lambda: pd.DataFrame(ROWS),
}


@pytest.mark.parametrize("form", ["path", *FORMS])
def test_training_is_the_commands(api, own, tmp_path, form):
    seen = []
    data = own.data if form == "path" else FORMS[form]()
    run = api.train(own.model, data, tmp_path / "api", on_step=seen.append, **OPTIONS)
    runs.assert_same_run(run.output, own.train("command", *FLAGS))
    assert run.finished and run.steps == seen
    assert [step.loss for step in seen] == runs.column(runs.metrics(run.output), "loss")
    assert "<td>" not in (run.output / "report.html").read_text()


@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_rows_need_a_file_only_beyond_a_bound(api, model, tmp_path, monkeypatch, form):
    opened = api.Model(model, precision="f32")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "spill"))
    in_memory = opened.evaluate(form(ROWS))
    monkeypatch.setattr("graft._data.MAX_BYTES_IN_MEMORY", 100)
    with pytest.raises(FileNotFoundError):
        opened.evaluate(form(ROWS))
    (tmp_path / "spill").mkdir()
    assert opened.evaluate(form(ROWS)) == in_memory
    with pytest.raises(api.InputError, match=r"^rows, row 7: "):
        opened.evaluate(form([*ROWS, {"prompt": "a"}]))
    assert not list((tmp_path / "spill").iterdir())


def test_rows_are_no_folder_of_their_name(api, own, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows").mkdir()
    run = api.train(own.model, ROWS, "rows/run", eval_data=ROWS, **OPTIONS)
    inputs = json.loads((run.output / "run.json").read_text())["inputs"]
    assert inputs == {"data": "rows", "eval-data": "eval_data"}


def test_messages_name_keywords_and_flags_that_python_lacks(api, model, tmp_path):
    with pytest.warns(api.GraftWarning, match="^top_k has no effect unless temperature is"):
        api.Model(model).generate("a", top_k=3, max_tokens=1)
    (tmp_path / "run.yaml").write_text("ranks: 2")
    with pytest.raises(api.InputError, match=r"^--ranks has no effect in Python"):
        api.train(model, ROWS, tmp_path / "run", config=tmp_path / "run.yaml")
    api.train(model, ROWS, tmp_path / "run", steps=1)
    with pytest.raises(api.InputError, match=r"with no_shuffle false, not true.* overwrite=True"):
        api.train(model, ROWS, tmp_path / "run", no_shuffle=True, resume=True)


def test_a_list_of_paths(api, own, tmp_path):
    first = tiny_models.write_jsonl(tmp_path / "a,b.jsonl", ROWS[:2])
    rest = tiny_models.write_jsonl(tmp_path / "c.jsonl", ROWS[2:])
    paths = [first, str(rest)]
    run = api.train(own.model, paths, tmp_path / "api", eval_data=paths, **OPTIONS)
    runs.assert_same_run(run.output, own.train("command", *FLAGS, "--eval-data", own.data))
    model = api.Model(own.model, precision="f32")
    assert model.evaluate(paths, ignore_fields=[]) == model.evaluate(ROWS)
    answers = model.generate_many([first, rest], max_tokens=2)
    assert answers == model.generate_many(ROWS, max_tokens=2)


@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_options_for_files_leave_rows_alone(api, model, form):
    rows = [{"prompt": "café\\?", "completion": "naïve"}]
    opened = api.Model(model)
    with pytest.warns(api.GraftWarning, match="has no effect on rows"):
        scored = opened.evaluate(form(rows), encoding="utf-16le", split_by="file")
    assert scored == opened.evaluate(rows)


def test_every_flag_is_an_option(api, graft):
    flags = re.findall(r"^  (?:-\w,)?--([\w-]+)", graft("train", "--help").stdout, re.MULTILINE)
    names = {flag.replace("-", "_") for flag in flags}
    expected = {name for name in names if not NOT_IN_PYTHON.fullmatch(name)} - {"help"}
    assert {*api.TrainOptions.__annotations__, "output", "eval_data"} == expected


def test_a_callback_that_stops_or_fails_loses_nothing(api, own, tmp_path):
    def train(on_step):
        return api.train(own.model, ROWS, tmp_path / "api", on_step=on_step, resume=True, **OPTIONS)

    stopped = train(lambda step: np.mean([step.step]) < 1)
    assert not stopped.finished and runs.saved_steps(stopped.output) == [1]
    with pytest.raises(RuntimeError, match="mine"):
        train(lambda step: (_ for _ in ()).throw(RuntimeError("mine")))
    assert runs.saved_steps(stopped.output) == [1, 2]
    runs.assert_same_run(train(None).output, own.train("command", *FLAGS))


def test_ctrl_c_saves_and_raises(api, own, tmp_path):
    script = (
        "import graft, sys\n"
        "graft.train(*sys.argv[1:], steps=10**6, on_step=lambda step: print(step.step, flush=True))"
    )
    command = [sys.executable, "-c", script, own.model, own.data, tmp_path / "run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"1\n"
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1].decode()
    assert "Stopped and saved" in errors and errors.endswith("KeyboardInterrupt\n")
    assert runs.saved_steps(tmp_path / "run") == [len(runs.metrics(tmp_path / "run"))]


def test_python_runs_while_the_engine_does(api, model, tmp_path):
    # The engine waits on this pipe, which it could not be given while it held the GIL.
    subprocess.run(["mkfifo", tmp_path / "pipe"], check=True)
    writer = threading.Thread(target=tiny_models.write_jsonl, args=(tmp_path / "pipe", ROWS))
    threading.Timer(0.2, writer.start).start()
    assert api.Model(model).evaluate(tmp_path / "pipe").rows == len(ROWS)


def run_script(script, model):
    """In a process of its own, since what these scripts guard against is a deadlock or a crash."""
    command = [sys.executable, "-c", textwrap.dedent(script), model]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("make", ["model.new_adapter()", "graft.Model(sys.argv[1], quiet=True)"])
def test_what_is_dropped_is_freed_inside_any_other_code(api, model, make):
    script = f"""
        import concurrent.futures, graft, sys, threading
        model = graft.Model(sys.argv[1], quiet=True)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            for other_code in (lambda: pool.submit(int).result(), model.new_adapter):
                dropped = [{make} for _ in range(40)]
                # One goes at each call and return, where the garbage collector could run.
                sys.setprofile(lambda *_: dropped and dropped.pop())
                other_code()
                sys.setprofile(None)
                assert not dropped
        del model, other_code
        for thread in set(threading.enumerate()) - {{threading.main_thread()}}:
            thread.join()
    """
    run_script(script, model)


def test_a_stream_may_be_collected_on_the_engines_thread(api, model):
    script = """
        import graft, sys, threading
        streams, has_begun = [], threading.Event()

        def collect(frame, event, _):
            if streams and (event, frame.f_code.co_name) == ("call", "set_result"):
                has_begun.wait()
                streams.clear()

        threading.setprofile(collect)
        model = graft.Model(sys.argv[1], quiet=True)
        streams.append(model.generate("what is 1?", stream=True, max_tokens=12))
        next(streams[0])
        has_begun.set()
        model.generate("what is 1?", max_tokens=1)
        assert not streams
    """
    run_script(script, model)


def test_python_ends_in_the_middle_of_an_answer(api, tiny_model):
    script = """
        import atexit, sys

        @atexit.register
        def too_late():
            try:
                policy.generate("a")
            except graft.InputError as error:
                print(error)

        import graft
        policy = graft.Model(sys.argv[1], quiet=True).new_adapter()
        unread = policy.generate("what is 1?", stream=True, max_tokens=190_000)
        next(unread)
    """
    endless = tiny_model("qwen3", tokenizer=True, max_position_embeddings=200_000)
    assert run_script(script, endless) == "the model is closed\n"


def test_a_forked_child_ends_without_its_parents_stream(api, tiny_model):
    script = """
        import graft, os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        model = graft.Model(sys.argv[1], quiet=True)
        unread = model.generate("what is 1?", stream=True, max_tokens=190_000)
        next(unread)
        if os.fork():
            print(os.wait()[1])
    """
    endless = tiny_model("qwen3", tokenizer=True, max_position_embeddings=200_000)
    assert run_script(script, endless) == "0\n"


def test_a_call_that_a_close_overtakes_is_refused(api, model):
    opened = api.Model(model)
    # As if another thread closed it just after the call had found it open.
    opened._check_open = opened.close
    with pytest.raises(api.InputError, match="model is closed"):
        opened.evaluate(ROWS)


def test_answers_are_transformers(api, model, tiny_adapter):
    adapter = tiny_adapter(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    chat = [{"role": "user", "content": "what is 1?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    tokens = tiny_models.greedy(tiny_models.load(model, adapter), prompt, 12)
    text = tokenizer.decode(tokens, skip_special_tokens=True)

    with api.Model(model, adapter, precision="f32") as opened:
        assert next(opened.generate(chat, stream=True, max_tokens=200))
        pieces = list(opened.generate(chat, stream=True, max_tokens=12))
        assert len(pieces) > 1 and "".join(pieces) == text
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            calls = [pool.submit(opened.generate, "what is 1?", max_tokens=12) for _ in range(3)]
        assert [call.result() for call in calls] == [text] * 3
        with pytest.warns(api.GraftWarning, match=r"^rows mixes kinds.*\(row 2\)"):
            answers = opened.generate_many(["what is 1?", ROWS[1]], max_tokens=12)
        assert [(answer.text, answer.token_ids) for answer in answers] == [(text, tokens)] * 2
        continued = tiny_models.greedy(tiny_models.load(model, adapter), tokenizer.encode("the"), 5)
        assert opened.generate("the", raw=True, max_tokens=5) == tokenizer.decode(
            continued, skip_special_tokens=True
        )
    with pytest.raises(api.InputError, match="closed"):
        opened.generate("again")


def test_relative_paths_outlast_a_change_of_folder(api, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").symlink_to(model)
    (tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    run = api.train("base", ROWS, "run", chat_template="chat.jinja", eval_data=ROWS, **OPTIONS)
    opened = api.Model("base", "run", precision="f32")
    monkeypatch.chdir("/")
    for tuned in (opened, run.load(precision="f32")):
        assert tuned.evaluate(ROWS).loss == pytest.approx(run.steps[-1].eval_loss, abs=1e-5)


def test_scores_are_transformers(api, model):
    rows = tiny_models.random_rows(model)
    result = api.Model(model, precision="f32").evaluate(rows, logprobs=True)
    scores = [runs.torch.tensor(row) for row in result.logprobs]
    runs.assert_log_probabilities_match(scores, tiny_models.load(model), rows)
    loss = tiny_models.mean_loss(tiny_models.load(model), rows)
    assert result.perplexity == pytest.approx(loss.exp().item(), rel=1e-4)


def test_a_run_loads_as_it_was_trained_and_exports(api, own, tmp_path):
    options = OPTIONS | {"system": "--be brief", "lr": 0.01}
    run = api.train(own.model, ROWS, tmp_path / "api", eval_data=ROWS, **options)
    tuned = run.load(precision="f32")
    assert tuned.evaluate(ROWS).loss == pytest.approx(run.steps[-1].eval_loss, abs=1e-5)
    with pytest.warns(api.GraftWarning, match="no effect") as caught:
        merged = tuned.export(tmp_path / "merged", "hf", recompute="as-forward").output
    assert caught[0].filename == __file__
    assert "--be brief" in (merged / "chat_template.jinja").read_text()
    rows = tiny_models.random_rows(own.model)
    scores = [row.detach() for row in tiny_models.log_probabilities(tiny_models.load(merged), rows)]
    runs.assert_log_probabilities_match(scores, own.open(run.output), rows)


def test_the_view_is_the_converters_file(api, convertible):
    model = convertible("mixtral")
    view = api.Model(model.folder).gguf()
    expected = gguf_models.tensors(model.converted("f32"))
    assert set(view) == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(view[name], tensor.data, strict=True)
    assert view.metadata["general.architecture"] == "llama"
    np.testing.assert_array_equal(
        view.rows("token_embd.weight", 2, 4), view["token_embd.weight"][2:4]
    )
    with pytest.raises(IndexError):
        view.rows("output_norm.weight", 0, 2)


@pytest.mark.parametrize(
    ("data", "options", "kind", "cause"),
    [
        ([ROWS[0], {"prompt": "a"}], {}, ValueError, "^rows, row 2: the row has `prompt` but no"),
        ([ROWS[0], "text"], {}, ValueError, "^rows, row 2: expected a dict"),
        ([{"text": object()}], {}, ValueError, "^rows, row 1: a value of the type object"),
        ({"train": ROWS, "test": ROWS}, {}, ValueError, "pick a split"),
        ([], {}, ValueError, "no rows"),
        ("missing.csv", {}, ValueError, "missing.csv"),
        (ROWS, {"epoch": 2}, TypeError, "did you mean 'epochs'"),
        (ROWS, {"learning_rate": 1}, TypeError, "did you mean 'lr'"),
        (ROWS, {"rank": 2.5}, ValueError, "^rank: expected a whole number"),
        (ROWS, {"batch_size": 0}, ValueError, "^batch_size must be from 1 to"),
        (ROWS, {"system": ["a", "b"]}, ValueError, "^system takes one value"),
        (ROWS, {"method": "full", "rank": 4}, ValueError, '^rank has no effect with method="full"'),
        (ROWS, {"resume": True, "overwrite": True}, ValueError, "^overwrite=True .* resume=True"),
        (ROWS, {"system": print}, TypeError, "system cannot be"),
        (ROWS, {"lr": 1e30, "steps": 9, "clip": 0}, RuntimeError, "not finite"),
    ],
)
def test_mistakes_are_ordinary_exceptions(api, model, tmp_path, data, options, kind, cause):
    with pytest.raises(kind, match=cause):
        api.train(model, data, tmp_path / "run", **options)
    assert runs.saved_steps(tmp_path / "run") == []


def test_a_notebook_shows_progress(api, own, tmp_path):
    files = json.dumps([str(path) for path in (own.model, own.data, tmp_path / "run")])
    manager, client = start_new_kernel()
    shown = []
    try:
        cell = f"import graft\ngraft.train(*{files}, steps=11)"
        reply = client.execute_interactive(cell, output_hook=shown.append, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    assert re.search(r"Training: 100%.*11/11.*loss", str([one["content"] for one in shown]))
