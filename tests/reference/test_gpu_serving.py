"""Many adapters in one batch on a GPU, against PEFT."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import assert_greedy
from tiny_models import EXPERT_FAMILIES, load


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_5"])
def test_mixed_adapters(gpu, serve, store, tiny_model, tiny_adapter, tmp_path, family):
    model = tiny_model(family)
    adapters = {
        "shelf/low": tiny_adapter(model, seed=1, r=2),
        "disk/high": tiny_adapter(model, seed=2, r=24, experts=family in EXPERT_FAMILIES),
        "disk/head": tiny_adapter(model, seed=3, modules_to_save=("lm_head",)),
    }
    for place, adapter in adapters.items():
        shutil.copytree(adapter, tmp_path / place)
    sources = ("--adapter-dir", tmp_path / "disk", "--peer", store(tmp_path / "shelf").address)
    # Fewer slots than adapters, so that one lands while others decode.
    flags = (
        "--max-loras",
        2,
        "--lora-targets",
        "all-linear" + ",experts,router" * ("moe" in family),
    )
    served = serve(model, *gpu, *sources, *flags, "--max-model-len", 128, "--max-num-seqs", 8)
    assert "on cuda" in served.log.read_text()

    references = {"base": load(model)}
    references |= {place.split("/")[1]: load(model, path) for place, path in adapters.items()}
    requests = [(name, list(range(9, 9 + length))) for length in (3, 70) for name in references]
    with ThreadPoolExecutor(len(requests)) as clients:
        answers = list(
            clients.map(lambda r: served.complete_without_client(*r, max_tokens=12), requests)
        )
    for (name, prompt), answer in zip(requests, answers, strict=True):
        assert_greedy(references[name], prompt, answer.choices[0])


def test_sampling_and_scores_are_the_cpus(gpu, serve, tiny_model):
    model = tiny_model("qwen3")
    flags = ("--precision", "f32", "--max-model-len", 128)
    servers = [serve(model, *device, *flags) for device in (gpu, ("--device", "cpu"))]
    drawn = {"temperature": 2, "seed": 5, "max_tokens": 5, "logprobs": 3}
    # The last fetches its logits, beside others that do not.
    changes = [{"echo": True}, {"top_p": 0.8}, {"min_p": 0.5}, {"repetition_penalty": 3}]

    def answers(served):
        def ask(change):
            return served.complete_without_client("base", [9, 10, 11], **drawn | change)

        with ThreadPoolExecutor(len(changes)) as clients:
            return [answer.choices[0].logprobs for answer in clients.map(ask, changes)]

    for own, expected in zip(*map(answers, servers), strict=True):
        assert own.tokens == expected.tokens
        assert own.token_logprobs[1:] == pytest.approx(expected.token_logprobs[1:], abs=1e-4)
        for best, right in zip(own.top_logprobs[1:], expected.top_logprobs[1:], strict=True):
            assert vars(best) == pytest.approx(vars(right), abs=1e-4)
