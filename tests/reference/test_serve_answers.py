"""What the server answers, through OpenAI's client, against transformers and PEFT."""

import collections
import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import llama_cpp_converter
import llama_cpp_programs
import pytest
import tiny_models
import torch
from edited_models import edit_json, edited, load
from gguf_models import dequantized_folder
from servers import ENDLESS, assert_greedy, eventually, next_logprobs
from test_expert_folders import through_nf4
from tiny_models import EXPERT_FAMILIES, FAMILIES, random_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
GOES_ON = {"extra_body": {"ignore_eos": True}}


def prompts_of(model, lengths):
    return [row["input_ids"] for row in random_rows(model, lengths)]


def pinned(adapters):
    return [f"--adapter={name}={path}" for name, path in adapters.items()]


def check_alone_and_together(served, model, adapters):
    references = {name: load(model, path) for name, path in ({"base": None} | adapters).items()}
    prompts = prompts_of(model, (1, 3, 50, 125))

    def ask(name):
        return served.complete(name, prompts, max_tokens=12, **GOES_ON).choices

    def check(name, choices):
        for prompt, choice in zip(prompts, choices, strict=True):
            assert_greedy(references[name], prompt, choice)

    # An answer of each stays in the batch, so that every step mixes them all.
    with contextlib.ExitStack() as others, ThreadPoolExecutor() as threads:
        for name in references:
            next(others.enter_context(served.complete(name, [5, 6], stream=True, **ENDLESS)))
        together = list(threads.map(ask, references))
        # One that outgrows LongRoPE's short positions waits a step to be read again.
        eventually(lambda: served.metric("sequences_running") >= len(references))
    for name, choices in zip(references, together, strict=True):
        check(name, choices)
    eventually(lambda: served.metric("sequences_running") == 0)
    name = next(iter(adapters))
    check(name, ask(name))


def roomy(model, place):
    """The same model, with positions enough for an answer that never ends."""
    copy = shutil.copytree(model, place / "roomy")
    edit_json(copy / "config.json", {"max_position_embeddings": 200_000})
    return copy


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt2"])
def test_every_family_with_mixed_adapters(serve, tiny_model, tiny_adapter, tmp_path, family):
    original = tiny_model(family)
    model = roomy(original, tmp_path)
    adapters = {
        "everything": tiny_adapter(original, experts=family in EXPERT_FAMILIES),
        "ends": tiny_adapter(
            original, target_modules=("embed_tokens", "o_proj", "lm_head"), r=18, seed=1
        ),
    }
    check_alone_and_together(serve(model, *pinned(adapters)), model, adapters)


def test_learned_positions(serve, tiny_model, tiny_adapter):
    model = tiny_model("gpt2")
    adapter = tiny_adapter(model, target_modules=("wpe", "c_attn"))
    served = serve(model, f"--adapter=a={adapter}")
    (prompt,) = prompts_of(model, (290,))
    (choice,) = served.complete("a", prompt, max_tokens=50, **GOES_ON).choices
    assert (len(choice.token_ids), choice.finish_reason) == (10, "length")
    assert_greedy(load(model, adapter), prompt, choice)


KINDS = {
    "qwen2": {
        "patterns": {"rank_pattern": {"q_proj": 3, "up_proj": 33}, "alpha_pattern": {"q_proj": 11}},
        "rslora": {
            "use_rslora": True,
            "r": 1,
            "layers_to_transform": [1],
            "target_modules": ["v_proj"],
        },
        "rank 64": {"r": 64},
        "saved head": {"modules_to_save": ["embed_tokens", "lm_head"]},
        "saved norms": {"modules_to_save": ["input_layernorm"], "bias": "all"},
    },
    "deepseek_v3": {
        "latent": {"target_modules": ["kv_b_proj"]},
        "down": {"target_modules": [], "target_parameters": ["experts.down_proj"], "r": 2},
    },
    "qwen4_exp": {"table": {"target_modules": ["ngram_embedding"]}},
}


@pytest.mark.parametrize("family", KINDS)
def test_every_kind_of_adapter_in_one_batch(serve, tiny_model, tmp_path, family):
    model = roomy(tiny_model(family), tmp_path)
    adapters = {
        name: tiny_models.make_adapter(tmp_path / name, model, seed=seed, **settings)
        for seed, (name, settings) in enumerate(KINDS[family].items())
    }
    check_alone_and_together(serve(model, *pinned(adapters)), model, adapters)


def test_a_quantised_gguf_with_permuted_rows(serve, convertible, tiny_adapter, tmp_path):
    wide = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "intermediate_size": 512}
    source = convertible("llama", **wide)
    file = llama_cpp_programs.quantize(source.converted(), tmp_path / "q.gguf", "Q4_K_M")
    adapter = tiny_adapter(source.folder)
    reference = load(dequantized_folder(file, source.folder, tmp_path / "plain"), adapter)
    (prompt,) = prompts_of(source.folder, (70,))
    exact = serve(file, f"--adapter=a={adapter}").complete("a", prompt, **GOES_ON)
    assert_greedy(reference, prompt, exact.choices[0])

    # With the usual rounding, each token is still far nearer the adapter's answer than the base's.
    served = serve(file, f"--adapter=a={adapter}", "--precision", "auto")
    (choice,) = served.complete("a", prompt, echo=True, max_tokens=20, **GOES_ON).choices
    tokens = torch.tensor(prompt + choice.token_ids)

    def error(model):
        expected = next_logprobs(model, tokens[:-1].tolist()).gather(1, tokens[1:, None])[:, 0]
        return (torch.tensor(choice.logprobs.token_logprobs[1:]) - expected).abs().mean()

    assert error(reference) < 0.05 * error(load(tmp_path / "plain"))


def through_q8_0(weight):
    gguf = llama_cpp_converter.load("gguf")
    kind = gguf.GGMLQuantizationType.Q8_0
    return torch.tensor(gguf.quants.dequantize(gguf.quants.quantize(weight.numpy(), kind), kind))


@pytest.mark.parametrize("kind", ["nf4", "q8_0"])
@pytest.mark.parametrize("family", ["mistral", "mixtral"])
def test_weights_quantised_while_loading(serve, tiny_model, tiny_adapter, tmp_path, family, kind):
    def rounded(name, weight):
        if not name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")):
            return weight
        with torch.compiler.set_stance("force_eager"):
            return {"nf4": through_nf4, "q8_0": through_q8_0}[kind](weight).reshape(weight.shape)

    # Rows of whole blocks.
    model = tiny_model(family, hidden_size=96, intermediate_size=64, head_dim=16)
    plain = edited(
        model, tmp_path / "plain", lambda old: {n: rounded(n, w) for n, w in old.items()}
    )
    adapter = tiny_adapter(model, experts=family in EXPERT_FAMILIES)
    served = serve(model, "--quantize", kind, f"--adapter=a={adapter}")
    prompts = prompts_of(model, (3, 70))
    for name, reference in {"base": load(plain), "a": load(plain, adapter)}.items():
        choices = served.complete(name, prompts, **GOES_ON).choices
        for prompt, choice in zip(prompts, choices, strict=True):
            assert_greedy(reference, prompt, choice)


@pytest.mark.parametrize("family", ["mistral", "qwen3_5"])
def test_a_cache_too_small_for_the_batch_changes_no_answer(serve, graft, tiny_model, family):
    model = tiny_model(family)
    floor = graft("serve", model, "--port", 0, "--memory-limit", "1MB", status=2).stderr
    assert "more than --memory-limit" in floor
    limit = 128_000_000
    while "need" in (refused := refusal_at(graft, model, limit)) and "cache" not in refused:
        limit += 200_000
    served = serve(model, "--memory-limit", f"{limit + 600_000}B")
    prompts = prompts_of(model, [20 + 7 * i for i in range(24)])
    choices = served.complete("base", prompts, max_tokens=150, **GOES_ON).choices
    assert served.metric("preemptions_total") > 0
    reference = load(model)
    for prompt, choice in zip(prompts, choices, strict=True):
        assert_greedy(reference, prompt, choice)


def refusal_at(graft, model, limit):
    flags = (
        "--port",
        0,
        "--precision",
        "f32",
        "--max-model-len",
        512,
        "--memory-limit",
        f"{limit}B",
    )
    return graft("serve", model, *flags, status=2, timeout=60).stderr


@pytest.fixture
def plain(serve, tiny_model):
    model = tiny_model("mistral")
    return serve(model), load(model), prompts_of(model, (150,))[0]


def test_echo_scores_the_prompt_even_when_it_is_cached(plain):
    served, reference, prompt = plain
    served.complete("base", prompt)
    assert served.complete("base", prompt).usage.prompt_tokens_details.cached_tokens == 128
    answer = served.complete("base", prompt, echo=True, max_tokens=0, logprobs=3)
    scores = answer.choices[0].logprobs
    assert (answer.usage.completion_tokens, scores.token_logprobs[0]) == (0, None)
    assert scores.tokens == [f"token_id:{token}" for token in prompt]
    for table, token, own, best in zip(
        next_logprobs(reference, prompt),
        prompt[1:],
        scores.token_logprobs[1:],
        scores.top_logprobs[1:],
        strict=False,
    ):
        expected = {
            f"token_id:{i}": table[i].item() for i in [*table.topk(3).indices.tolist(), token]
        }
        assert best == pytest.approx(expected, abs=1e-4)
        assert own == pytest.approx(table[token].item(), abs=1e-4)


def test_penalties_and_biases(plain):
    served, reference, prompt = plain
    tokens = prompt[:20]
    for _ in range(30):
        with torch.no_grad():
            logits = reference(torch.tensor([tokens])).logits[0, -1]
        logits[7] += 9
        seen = torch.tensor(sorted(set(tokens)))
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        for token, count in collections.Counter(tokens[20:]).items():
            logits[token] -= -0.5 + 0.7 * count
        tokens = [*tokens, logits.argmax().item()]
    assert 2 < tokens[20:].count(7) < 30
    rules = {"logit_bias": {"7": 9}, "presence_penalty": -0.5, "frequency_penalty": 0.7}
    extra = {"repetition_penalty": 1.3, "ignore_eos": True}
    answer = served.complete("base", prompt[:20], max_tokens=30, extra_body=extra, **rules)
    assert answer.choices[0].token_ids == tokens[20:]


@pytest.mark.parametrize("cut", [{"top_k": 4}, {"min_p": 0.45}, {"top_p": 0.25}], ids=str)
def test_draws_follow_the_distribution(plain, cut):
    served, reference, prompt = plain
    shares, order = (
        (next_logprobs(reference, prompt[:9])[-1] / 0.7).softmax(-1).sort(descending=True)
    )
    kept = {
        "top_k": 4,
        "min_p": (shares >= 0.45 * shares[0]).sum(),
        "top_p": (shares.cumsum(0) < 0.25).sum() + 1,
    }[next(iter(cut))]
    expected = dict(
        zip(order[:kept].tolist(), (shares[:kept] / shares[:kept].sum()).tolist(), strict=True)
    )
    draws = collections.Counter(
        choice.token_ids[0]
        for seed in range(8)
        for choice in served.complete(
            "base",
            prompt[:9],
            temperature=0.7,
            n=250,
            seed=seed,
            max_tokens=1,
            logprobs=None,
            extra_body=cut,
        ).choices
    )
    assert len(expected) > 1
    # Over four standard deviations.
    assert {token: count / 2000 for token, count in draws.items()} == pytest.approx(
        expected, abs=0.05
    )


def test_a_seed_repeats_an_answer_whatever_runs_beside_it(plain):
    served, _, prompt = plain

    def draw(prompts, **options):
        answer = served.complete("base", prompts, temperature=1, n=2, **GOES_ON, **options)
        return [choice.token_ids for choice in answer.choices]

    first = draw(prompt, seed=-3)
    assert first[0] != first[1]
    assert draw([prompt[:5], prompt], seed=-3)[2:] == first
    assert draw(prompt, seed=4) != first
    assert draw(prompt) != draw(prompt)
