"""The program as a shell sees it: flags, config files, streams, statuses and signals."""

import contextlib
import json
import math
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMMANDS = [
    "train",
    "plan",
    "eval",
    "generate",
    "chat",
    "serve",
    "store",
    "data",
    "export",
    "inspect",
]
PAIRS = [{"prompt": f"what is {n}?", "completion": "the answer " * n} for n in range(1, 7)]
# In bf16, the default on some processors, a greedy answer depends on what shares its pass.
EXACT = ("--precision", "f32")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def json_lines(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def metrics(folder):
    """The whole lines so far, without their times."""
    path = folder / "metrics.jsonl"
    return [line | {"seconds": 0} for line in json_lines(path.read_text())] if path.exists() else []


def weights(folder):
    return (folder / "adapter_model.safetensors").read_bytes()


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


def read_until(stream, text):
    assert any(text in line for line in stream)


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("smollm2", tokenizer=True)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", PAIRS)


@pytest.fixture
def start(build_dir):
    """Starts the program, and kills it at the end of the test."""
    with contextlib.ExitStack() as stack:

        def run(*arguments, **options):
            streams = {
                "stdin": subprocess.DEVNULL,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.PIPE,
            }
            command = [str(part) for part in (build_dir / "graft", *arguments)]
            process = stack.enter_context(subprocess.Popen(command, text=True, **streams | options))
            stack.callback(process.kill)
            return process

        yield run


@pytest.fixture
def on_terminal(start):
    """Runs the program with a terminal for its streams, and returns what that was sent."""

    def run(*arguments, typed=b"", env=None):
        ours, theirs = pty.openpty()
        environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | (env or {})
        process = start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)
        os.write(ours, typed)
        shown = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with EIO.
            while block := os.read(ours, 65536):
                shown += block
        os.close(ours)
        assert process.wait() == 0, shown
        return shown.decode()

    return run


class TestUsage:
    def test_version_and_overview(self, graft):
        assert re.fullmatch(r"graft \d+\.\d+\.\d+\n", graft("--version").stdout)
        assert all(command in graft("--help").stdout for command in COMMANDS)

    @pytest.mark.parametrize("command", COMMANDS)
    def test_every_flag_is_in_the_manual(self, graft, command):
        shown = graft(command, "--help")
        assert f"Usage: graft {command} " in shown.stdout and not shown.stderr
        flags = set(re.findall(r"--[a-z-]+", shown.stdout))
        assert flags and flags <= set(
            re.findall(r"--[a-z-]+", (ROOT / "docs/commands.md").read_text())
        )

    @pytest.mark.parametrize(
        ("line", "cause"),
        [
            ("", "a command is missing"),
            ("trian", "did you mean train?"),
            ("train m d", "--output is missing"),
            ("train m -o o", "DATA is missing"),
            ("train m d -o o e", "'e' is one argument too many"),
            ("train m d -o --resume", "-o needs a value"),
            ("train m d --output= --resume", "--output: the path is empty"),
            ("train m d -o o --batch_size=4", "did you mean --batch-size?"),
            ("train m d -o o --quantize gptq", "one of q8_0|q4_k|nf4"),
            ("train m d -o o --precision f16", "one of auto|f32|bf16|int8"),
            ("train m d -o o --rank 1.5", "--rank: expected a whole number"),
            ("train m d -o o --steps 99999999999999999999", "out of range"),
            ("train m d -o o --lr nan", "--lr: expected a number"),
            ("train m d -o o --lr 0,1", "--lr: expected a number"),
            ("train m d -o o --seed -1", "0 or more"),
            ("train m d -o o --threads 0", "--threads: expected 1 to"),
            ("train m d -o o --betas 0.9", "two numbers"),
            ("train m d -o o --targets q_proj,,v_proj", "separated by commas"),
            ("train m d -o o --memory-limit lots", "--memory-limit: 'lots' is not a size"),
            ("train m d -o o --optimizer sgd --betas 0.9,0.999", "--betas has no effect"),
            ("train m d -o o --optimizer sgd --eps 1e-8", "--eps has no effect"),
            ("generate m", "either a PROMPT or --input"),
            ("generate m hi --input d", "not both"),
            ("generate m hi --skip-bad-rows", "no effect without --input"),
            ("generate m hi --encoding gbk", "no effect without --input"),
            ("data m d --split-by page", "one of line|paragraph|file"),
            ("generate m hi --top-p 0", "--top-p must be above 0"),
            ("chat m --temperature -1", "--temperature must be 0 or more"),
            ("chat m --min-p 1.5", "--min-p must be from 0 to 1"),
            ("chat m --repetition-penalty 0", "--repetition-penalty must be above 0"),
            ("chat m --logprobs", "has no flag --logprobs"),
            ("generate m hi --logprobs", "--logprobs has no effect without --json"),
            ("generate m hi --stop=", "--stop: the value is empty"),
            ("generate --input d m", "'m'"),
            ("data m d --adapter a", "adapter_config.json"),
            ("eval m d", "'m'"),
        ],
    )
    def test_wrong_usage(self, graft, tmp_path, line, cause):
        refused = graft(*line.split(), status=2, cwd=tmp_path)
        assert cause in refused.stderr
        assert not refused.stdout and not list(tmp_path.iterdir())

    def test_messages_cannot_drive_a_terminal(self, graft):
        assert r"\u001b[2J\u009b\xff" in graft("\x1b[2J\x9b\udcff", status=2).stderr


class TestConfig:
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_is_the_same_as_flags(self, graft, model, pairs, tmp_path, encoding):
        template = tmp_path / "chat.jinja"
        template.write_text(
            "{{ extra | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>"
            "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
        )
        config = tmp_path / "run.yaml"
        config.write_text(
            f"---\nmodel: {model}\ndata: {pairs}\noutput: ~/config\nbatch_size: 2  # rows\n"
            "Rank: 3\nalpha:\nlr: 5\nepochs: 9\nno-shuffle: yes\nrslora: false\n"
            "targets:\n  - q_proj\n  - up_proj\nbetas: [0.5, 0.6]\ncheckpointing: on\n"
            f"system: Café\nchat-template: {template}\n"
            "chat-template-kwargs:\n  extra: [false, 'false', 2, 2.5, null, {a: b}]\n",
            encoding=encoding,
            newline="\r\n",
        )
        common = ["--lr", "1e-2", "--steps", "4"]
        graft("train", "--config", config, *common, env={"HOME": str(tmp_path)})
        flags = "--batch-size 2 --rank 3 --no-shuffle --targets q_proj,up_proj --betas 0.5,0.6"
        flags += " --checkpointing on --system Café"
        variables = json.dumps({"extra": [False, "false", 2, 2.5, None, {"a": "b"}]})
        chat = ["--chat-template", template, "--chat-template-kwargs", variables]
        graft("train", model, pairs, "-o", tmp_path / "flags", *common, *flags.split(), *chat)
        assert len(metrics(tmp_path / "config")) == 4
        assert metrics(tmp_path / "config") == metrics(tmp_path / "flags")
        assert weights(tmp_path / "config") == weights(tmp_path / "flags")

    @pytest.mark.parametrize(
        ("text", "cause"),
        [
            ("rank: 4\nepoch: 2", "line 2: unknown key 'epoch' (did you mean epochs?)"),
            ("batch-size: 4\nbatch_size: 8", "line 2: batch-size is already set on line 1"),
            ("rank: many", "line 1: rank: expected a whole number"),
            ("resume: perhaps", "true or false"),
            ("system: [a, b]", "not a list"),
            ("system: {a: b}", "not keys of its own"),
            ("config: other.yaml", "cannot name another"),
            ("rank: 4\n---\nlr: 1", "several YAML documents"),
            ("rank: 4\nlr: [1", "line 2"),
            ("targets:\n\t- q_proj\nlr: 1", "line 2: YAML is indented with spaces"),
            ("rank:\u00a04\nlr: 1", "line 1: type a plain space"),
            ("system: Note: be brief", "quote text that has a colon"),
            ("rank = 4", "expected lines such as"),
            (",", "run.yaml"),
            ("chat-template-kwargs: &a {b: *a}", "nest at most"),
            ("optimizer: sgd\neps: 1", "--eps has no effect"),
        ],
    )
    def test_mistakes(self, graft, tmp_path, text, cause):
        config = tmp_path / "run.yaml"
        config.write_text(text)
        assert cause in graft("train", "m", "d", "-o", "o", "--config", config, status=2).stderr

    def test_a_legacy_encoding_is_not_guessed(self, graft, tmp_path):
        config = tmp_path / "run.yaml"
        config.write_text("rank: 4\nsystem: Café\n", encoding="cp1252")
        refused = graft("train", "m", "d", "-o", "o", "--config", config, status=2)
        assert "line 2: it is not valid UTF-8; save the file as UTF-8" in refused.stderr


class TestData:
    def test_ids_need_no_tokenizer_or_weights(self, graft, model, tmp_path):
        shutil.copy(model / "config.json", tmp_path)
        rows = [{"input_ids": [5] * n, "labels": [-100] + [5] * (n - 1)} for n in (9, 2, 4)]
        rows.insert(0, {"input_ids": [3, 4, 5, 6, 7], "labels": [-100, 4, 5, -100, 7]})
        data = write_rows(tmp_path / "ids.jsonl", rows)
        assert json_lines(graft("data", tmp_path, data, "--json").stdout) == rows
        shown = graft("data", tmp_path, "-", "--rows", 1, input=data.read_text()).stdout
        assert "3 ⟦4 5⟧ 6 ⟦7⟧\n" in shown and "Row 2" not in shown
        assert re.search(r"Tokens +20 +2 +4 +9 +9\nTrained +15 +1 +3 +8 +8\n", shown)

    def test_highlights_the_answer(self, graft, on_terminal, model, tmp_path):
        data = write_rows(tmp_path / "d.jsonl", [{"prompt": "a\x1b[2Jb", "completion": "né"}])
        shown = graft("data", model, data).stdout
        assert "a\\u001b[2Jb<|im_end|>\n<|im_start|>assistant\n⟦né<|im_end|>⟧" in shown
        assert "\x1b[4;32mné<|im_end|>\x1b[0m" in on_terminal("data", model, data)
        assert "\x1b" not in on_terminal("data", model, data, env={"NO_COLOR": "1"})


class TestResults:
    def test_eval_agrees_with_its_log_probabilities(self, graft, model, pairs, tmp_path):
        file = tmp_path / "logprobs.jsonl"
        result = json.loads(graft("eval", model, pairs, "--json", "--logprobs", file).stdout)
        rows = json_lines(file.read_text())
        values = [value for row in rows for value in row]
        loss = -sum(values) / len(values)
        assert len(rows) == len(PAIRS)
        assert result == pytest.approx(
            {"loss": loss, "perplexity": math.exp(loss), "rows": 6, "target_tokens": len(values)},
            rel=1e-5,
        )
        table = graft("eval", model, pairs, "--exact-match").stdout
        assert {name: float(value) for name, value in map(str.split, table.splitlines())} == (
            pytest.approx(result | {"exact_match": 0}, rel=1e-4)
        )
        graft("eval", model, tmp_path / "missing", "--logprobs", file, status=2)
        graft("eval", model, file, "--logprobs", file, status=2)
        assert json_lines(file.read_text()) == rows

    def test_log_probabilities_follow_the_rows_of_the_file(self, graft, model, tmp_path):
        long = {"prompt": "word " * 200, "completion": "no"}
        rows = [long, {"text": "word " * 200}, {"prompt": "a", "completion": "b"}, long]
        data = write_rows(tmp_path / "rows.jsonl", rows)
        flags = ("--max-length", 150, "--logprobs", tmp_path / "out", "--json")
        report = json.loads(graft("eval", model, data, *flags).stdout)
        lengths = [len(row) for row in json_lines((tmp_path / "out").read_text())]
        assert lengths[0] == lengths[3] == 0 and lengths[1] > 150 > lengths[2] > 0
        assert (len(lengths), sum(lengths)) == (4, report["target_tokens"])

    def test_generate_gives_one_answer_in_every_form(self, start, graft, model, pairs):
        short = ["--max-tokens", 12, *EXACT]
        answers = json_lines(graft("generate", model, "--input", pairs, "--json", *short).stdout)
        assert len(answers) == len(PAIRS) and all(answer["token_ids"] for answer in answers)
        texts = [answer["text"] for answer in answers]
        for source, expected in (
            ([PAIRS[0]["prompt"]], texts[:1]),
            (["--input", pairs], [t.replace("\n", "\\n").replace("\r", "\\r") for t in texts]),
        ):
            printed = start("generate", model, *source, *short).stdout.buffer.read().decode()
            assert printed == "".join(text + "\n" for text in expected)

    def test_a_dash_reads_the_prompt_and_names_no_output_file(self, graft, model, pairs):
        flags = ["--json", "--max-tokens", 12]
        typed = graft("generate", model, "Two\nlines", *flags).stdout
        assert graft("generate", model, "-", *flags, input="Two\nlines\n").stdout == typed
        assert graft("generate", model, "-", *flags, input="-").stdout != typed
        assert "needs a file" in graft("eval", model, pairs, "--logprobs", "-", status=2).stderr

    def test_flags_without_effect_get_a_warning(self, graft, model):
        flags = ["--top-k", 3, "--max-tokens", 5, "--max-tokens", 1]
        warned = graft("generate", model, "--json", *flags, "--", "--help")
        assert "--top-k has no effect" in warned.stderr and "more than once" in warned.stderr
        assert len(json.loads(warned.stdout)["token_ids"]) == 1

    def test_chat_remembers_until_cleared(self, graft, model, tmp_path):
        short = ["--max-tokens", 12, *EXACT]

        def answer(*turns):
            roles = ["user", "assistant", "user"]
            messages = [{"role": r, "content": c} for r, c in zip(roles, turns, strict=False)]
            data = write_rows(tmp_path / "chat.jsonl", [{"messages": messages}])
            printed = graft("generate", model, "--input", data, "--json", *short).stdout
            return json.loads(printed)["text"]

        first = answer("one\ntwo")
        expected = [first, answer("one\ntwo", first, "three"), answer("three")]
        assert expected[1] != expected[2]
        typed = "one\\\ntwo\n\nthree\r\n/clear\nthree\n/exit\nfour\n"
        printed = graft("chat", model, *short, input=typed).stdout
        assert printed == re.sub("\r\n?", "\n", "".join(text + "\n" for text in expected))

    def test_chat_at_a_terminal_survives_a_bad_message(self, on_terminal, model):
        shown = on_terminal("chat", model, "--max-tokens", 3, typed=b"x" * 900 + b"\nhi\n/exit\n")
        assert shown.count("error: ") == 1 and shown.count(">>> ") == 3

    def test_output_that_cannot_be_written(self, start, graft, model, pairs):
        with open("/dev/full", "w") as full:
            for line in (["--help"], ["data", model, pairs], ["generate", model, "hi"]):
                process = start(*line, stdout=full)
                assert "No space left" in process.stderr.read() and process.wait() == 1
        assert not graft("eval", model, pairs, "--logprobs", "/dev/full", status=1).stdout
        reader, writer = os.pipe()
        os.close(reader)
        process = start("data", model, pairs, stdout=writer)
        os.close(writer)
        assert "error" not in process.stderr.read() and process.wait() == 1


class TestTraining:
    @pytest.fixture
    def train(self, model, pairs, tmp_path):
        return ["train", model, pairs, "-o", tmp_path / "run", "--batch-size", 2, "--threads", 1]

    def test_progress(self, graft, on_terminal, train):
        first_step = r"step 1/3, loss \d\.\d+, \d+ tokens/s, \d+ s left"
        plain = graft(*train)
        assert re.search(rf"Training +33% {first_step}\n", plain.stderr)
        assert "\x1b" not in plain.stderr and "Training" not in plain.stdout
        drawn = on_terminal(*train, "--overwrite")
        assert re.search(rf"\r\x1b\[KTraining +33% \[#+-+\] {first_step}\r\x1b\[K", drawn)
        assert "already finished" in graft(*train, "--resume").stdout

    @pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
    def test_a_signal_saves_and_resume_goes_on(self, start, train, tmp_path, stop):
        def stop_after(steps, *flags):
            process = start(*train, "--steps", 10**6, *flags)
            wait_until(lambda: len(metrics(tmp_path / "run")) > steps, process)
            process.send_signal(stop)
            message = process.stderr.read()
            assert process.wait() == 130 and "--resume" in message
            log = metrics(tmp_path / "run")
            assert f"saved at step {len(log)} of" in message and weights(tmp_path / "run")
            return log

        stopped = stop_after(2)
        resumed = stop_after(len(stopped) + 2, "--resume")
        shutil.rmtree(tmp_path / "run")
        assert stop_after(len(resumed))[: len(resumed)] == resumed

    def test_sigusr1_saves_and_goes_on(self, start, train, tmp_path):
        run = tmp_path / "run"
        process = start(*train, "--steps", 10**6)
        wait_until(lambda: metrics(run), process)
        assert not (run / "adapter_model.safetensors").exists()
        process.send_signal(signal.SIGUSR1)
        read_until(process.stderr, "Saved at step")
        assert weights(run)
        steps = len(metrics(run))
        wait_until(lambda: len(metrics(run)) > steps + 1, process)

    def test_a_second_signal_stops_at_once(self, start, train, tmp_path):
        # Validating on a million tokens makes a step that will not end.
        endless = write_rows(tmp_path / "long.jsonl", [{"input_ids": [5] * 500}] * 2000)
        process = start(*train, "--eval-data", endless, "--eval-every", 2)
        read_until(process.stderr, "step 1/3")
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        read_until(process.stderr, "A second signal")
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert not any("eval_loss" in step for step in metrics(tmp_path / "run"))

    def test_a_signal_before_training_stops_at_once(self, start, model, tmp_path):
        os.mkfifo(tmp_path / "rows")
        for command in (["train", "-o", tmp_path / "run"], ["eval"]):
            process = start(*command, model, tmp_path / "rows")
            with open(tmp_path / "rows", "w"):
                process.terminate()
                assert process.wait() == 130

    def test_a_file_size_limit_is_an_error(self, graft, train):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

        assert "File too large" in graft(*train, status=1, preexec_fn=limit).stderr

    def test_a_lost_log_does_not_end_the_run(self, start, train, tmp_path):
        reader, writer = os.pipe()
        os.close(reader)
        process = start(*train, stderr=writer)
        os.close(writer)
        assert process.wait() == 0 and len(metrics(tmp_path / "run")) == 3


def test_the_demo_holds_out_its_test_phrasings():
    def phrasings(name):
        rows = json_lines((ROOT / "examples" / name).read_text())
        for row in rows:
            values = re.split(r"[(),] ?", row["completion"])[1:-1]
            yield re.sub("|".join(rf"\b{value}\b" for value in values), "_", row["prompt"].lower())

    assert not set(phrasings("home-train.jsonl")) & set(phrasings("home-test.jsonl"))
