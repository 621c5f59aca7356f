"""What a run writes for people, as a browser, TensorBoard and the hub's library read it."""

import html
import json
import re
import subprocess

import pytest
import tiny_models
import training_runs as runs
import transformers
from huggingface_hub import ModelCard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

MARKUP = "</div></table><img src=x onerror=alert(1)><script>alert(2)</script>&amp; \"'"
ROWS = [{"prompt": f"{MARKUP} {n}?", "completion": f"<b>{n}</b>"} for n in range(6)]
STEPS = ("--steps", 6, "--batch-size", 2, "--lr", 0.02)
TAGS = {
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "train/learning_rate": "lr",
    "eval/loss": "eval_loss",
}


@pytest.fixture
def own(job, tiny_model):
    return job(tiny_model("qwen3", tokenizer=True), ROWS)


def assert_events_are_the_metrics(run):
    events = EventAccumulator(str(run), purge_orphaned_data=False).Reload()
    for tag, key in TAGS.items():
        steps = [step for step in runs.metrics(run) if key in step]
        scalars = events.Scalars(tag)
        assert [scalar.step for scalar in scalars] == runs.column(steps, "step")
        assert [scalar.value for scalar in scalars] == pytest.approx(runs.column(steps, key))


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_page_shows_the_run_and_markup_stays_text(own, page, method):
    name = "<i>run"
    flags = ("--method", method, "--eval-data", own.data, "--system", MARKUP)
    run = own.train(name, *STEPS, *flags, "--report-samples", 2)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto((run / "report.html").as_uri())

    assert len(fetched) == 1
    assert page.locator("script, img, b, i").count() == 0
    assert page.title() == page.locator("h1").text_content() == name
    assert MARKUP in page.locator("#settings dd").all_text_contents()
    log = runs.metrics(run)
    assert f"{log[-1]['eval_loss']:.4f}" in page.locator("#results dd").all_text_contents()
    for title in ("Validation loss", "Gradient norm", "Tokens/s"):
        assert page.get_by_role("img", name=title).locator("polyline").is_visible()
    dots = page.get_by_role("img", name="Loss", exact=True).locator("circle")
    assert dots.all_text_contents() == [f"Step {s['step']}: {s['loss']:.5g}" for s in log]
    heights = [dot.bounding_box()["y"] for dot in dots.all()]
    assert heights.index(min(heights)) == max(range(6), key=lambda step: log[step]["loss"])

    tokenizer = transformers.AutoTokenizer.from_pretrained(own.model)
    shown = [row.locator("td").all_text_contents() for row in page.locator("tbody tr").all()]
    assert len(shown) == 2
    for (prompt, expected, *answers), row in zip(shown, ROWS[::3], strict=True):
        chat = [{"role": "system", "content": MARKUP}, {"role": "user", "content": row["prompt"]}]
        assert prompt == tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True
        )
        assert expected == row["completion"]
        for answer, model in zip(answers, (own.reference(), own.open(run)), strict=True):
            tokens = tiny_models.greedy(model, tokenizer.encode(prompt), 12)
            start = tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
            assert answer.startswith(start.replace("\0", ""))
        assert answers[0] != answers[1]


def test_a_long_run_keeps_its_spike(job, tiny_model, page):
    model = tiny_model("qwen3")
    own = job(model, tiny_models.random_rows(model, (3, 4)))
    run = own.train("run", "--steps", 450, "--batch-size", 1)
    log = runs.metrics(run)
    log[200]["loss"] = 1000.0
    tiny_models.write_jsonl(run / "metrics.jsonl", log)
    own.train("run", "--steps", 450, "--batch-size", 1, "--resume")
    page.goto((run / "report.html").as_uri())
    chart = page.get_by_role("img", name="Loss", exact=True)
    top = chart.locator(".grid").last.bounding_box()["y"]
    assert chart.locator(".value").last.text_content() == "1000"
    assert chart.locator("polygon").bounding_box()["y"] == pytest.approx(top, abs=2)


def test_tensorboard_reads_each_step_once_after_a_crash(own):
    flags = (*STEPS, "--eval-data", own.data, "--save-every", 4)
    run = own.train("run", *flags)
    assert_events_are_the_metrics(run)
    # As if it had died in step 6, with half a record written.
    (run / "saves" / "step-6").rename(run / "saves" / "step-6.partial")
    (events,) = run.glob("*tfevents*")
    events.write_bytes(events.read_bytes()[:-9])
    own.train("run", *flags, "--resume")
    assert_events_are_the_metrics(run)
    own.train("run", "--steps", 2, "--eval-data", own.data, "--overwrite")
    assert_events_are_the_metrics(run)


def test_the_card_holds_no_path_and_no_row(own, tmp_path):
    run = own.train("run", *STEPS, "--rank", 4, "--system", "a | b\n# [c](d) <e>")
    card = ModelCard.load(run / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("peft", None)
    assert "| rank | 4 |" in card.text
    assert f"| Last loss | {runs.metrics(run)[-1]['loss']:.4f} |" in card.text
    (system,) = (line for line in card.text.splitlines() if line.startswith("| system"))
    assert html.unescape(system.split(" | ")[1]) == "a | b\n# [c](d) <e> |"
    assert not set("[]<>") & set(system)
    assert "onerror" not in card.content
    assert str(tmp_path.parent) not in card.content + (run / "report.html").read_text()


@pytest.mark.parametrize("method", ["lora", "full"])
def test_no_file_quotes_a_row_unless_asked(job, tiny_model, method):
    rows = [{"prompt": f"secretquestion {n}", "completion": f"secretanswer {n}"} for n in range(6)]
    own = job(tiny_model("qwen3", tokenizer=True), rows)
    flags = (*STEPS, "--method", method, "--eval-fraction", 0.3, "--save-every", 4)

    def quoting(run):
        return [path.name for path, text in runs.snapshot(run).items() if b"secret" in text]

    assert quoting(own.train("run", *flags)) == []
    assert quoting(own.train("run", *flags, "--resume", "--report-samples", 1)) == ["report.html"]


def test_a_save_does_not_read_the_steps_before_it(job, tiny_model, build_dir):
    model = tiny_model("qwen3")
    own = job(model, tiny_models.random_rows(model, (3, 4)))

    def bytes_read(steps):
        flags = ("--steps", steps, "--save-every", 50, "--rank", 1, "--threads", 1)
        command = [build_dir / "graft", *own.arguments(f"run-{steps}", *flags)]
        # A shell's counters include those of the children that have ended.
        shell = ["sh", "-c", '"$@" && cat /proc/$$/io', "sh", *map(str, command)]
        counters = subprocess.run(shell, capture_output=True, text=True, check=True).stdout
        return int(re.search(r"rchar: (\d+)", counters)[1])

    assert bytes_read(1000) < 10 * bytes_read(100)


def test_a_readme_that_someone_wrote_stays(own):
    run = own.train("run", *STEPS)
    lines = (run / "README.md").read_text().splitlines()
    edited = "\n".join(line for line in lines if "Written by Graft" not in line)
    (run / "README.md").write_text(edited)
    warnings = own.run("run", *STEPS, "--overwrite", "--save-every", 2).stderr
    assert warnings.count("README.md is not Graft's") == 1
    assert (run / "README.md").read_text() == edited


def test_plain_text_is_continued_from_its_middle(job, tiny_model, page):
    text = "the user asks a question and the assistant answers it"
    own = job(tiny_model("qwen3", tokenizer=True), [{"text": text}])
    run = own.train("run", "--steps", 2, "--report-samples", 1)
    page.goto((run / "report.html").as_uri())
    prompt, rest, *_ = page.locator("td").all_text_contents()
    assert prompt and rest and prompt + rest == text


def test_samples_that_cannot_be_had_are_named(job, tiny_model):
    model = tiny_model("qwen3")
    own = job(model, tiny_models.random_rows(model))
    assert "--report-samples has no effect" in own.run("a", "--report-samples", 1).stderr
    assert "from 0 to 64" in own.run("b", "--report-samples", 65, status=2).stderr
    assert json.loads((own.folder / "a" / "run.json").read_text())["format"] == 1
