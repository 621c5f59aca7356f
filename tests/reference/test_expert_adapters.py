"""Adapters on models with experts, in each form that PEFT has saved them in."""

import json
import warnings

import peft
import pytest
import safetensors.torch
import tiny_models
import torch
from edited_models import ABSENT, Checker, edited, load, without
from exports import make_adapter

PREFIX = "base_model.model."
GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"


@pytest.fixture
def check(graft, tmp_path):
    return Checker(graft, tmp_path)


@pytest.fixture
def make(tmp_path):
    return lambda model, **config: make_adapter(tmp_path / "peft", model, **config)


def weights(adapter):
    return safetensors.torch.load_file(adapter / "adapter_model.safetensors")


def load_whole(model, adapter):
    """In PEFT, which must find each tensor that it wants and want each that it finds."""
    with warnings.catch_warnings(action="always", record=True) as caught:
        loaded = tiny_models.load(model, adapter)
    assert [str(w.message) for w in caught if "deprecated" not in str(w.message)] == []
    wanted = peft.get_peft_model_state_dict(loaded, save_embedding_layers=False)
    assert weights(adapter).keys() == wanted.keys()
    return loaded


def parameters(*names, modules=(), **config):
    return {"target_modules": list(modules), "target_parameters": list(names), **config}


CASES = {
    "own ranks and scales": (
        "qwen3_moe",
        parameters(
            GATE_UP,
            DOWN,
            "mlp.gate.weight",
            use_rslora=True,
            rank_pattern={"gate_up_proj": 3, r"2\.mlp\.gate\.weight": 2},
            alpha_pattern={r"0\.mlp\.experts\.down_proj": 2.5, "gate": 100},
        ),
    ),
    "one layer's, of two kinds": (
        "mixtral",
        parameters("0.mlp." + GATE_UP, "1.mlp." + DOWN, modules=["q_proj"]),
    ),
    "transposed": ("gpt_oss", parameters(GATE_UP, DOWN, "router.weight")),
    "transposed, with all biases": ("gpt_oss", parameters(GATE_UP, DOWN, bias="all")),
    "transposed without saying so": ("llama4", parameters(GATE_UP, DOWN, "router.weight")),
    "a linear router": ("gemma4_moe", parameters(DOWN, modules=["router.proj"])),
    "PEFT's all-linear": ("deepseek_v3", {"target_modules": "all-linear"}),
    "a linear layer as a parameter": ("glm4_moe", parameters("shared_experts.up_proj.weight")),
    "a saved router with its buffer": (
        "glm4_moe",
        {"target_modules": ["q_proj"], "modules_to_save": ["gate"]},
    ),
    "a saved convolution": (
        "qwen3_next",
        {"target_modules": ["out_proj"], "modules_to_save": ["conv1d", "linear_attn.norm"]},
    ),
}


@pytest.mark.parametrize(("family", "config"), CASES.values(), ids=CASES)
def test_adapters_go_both_ways(check, tiny_model, make, family, config):
    model = tiny_model(family)
    theirs = make(model, **config)
    check.agrees(load(model, theirs), model, theirs)
    # After steps too small to matter, what Graft writes must be the same adapter to PEFT.
    ours = check.train(model, "--init-adapter", theirs, lr=1e-12)
    check.agrees(load(model, ours), model, theirs)


ATTENTION = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"}
DENSE = {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}
SHARED = {name.replace("mlp", "shared_experts") for name in DENSE}


@pytest.mark.parametrize(
    ("family", "targets", "adapted"),
    [
        ("glm4_moe", "all-linear", ATTENTION | DENSE | SHARED),
        ("glm4_moe", "down_proj,router", {"mlp.down_proj", "shared_experts.down_proj", "mlp.gate"}),
        ("mixtral", "all-linear,experts", ATTENTION | {GATE_UP, DOWN}),
        ("gpt_oss", "layers.1.mlp.experts.down_proj,router", {DOWN, "mlp.router"}),
        ("llama4", "experts.gate_up_proj,router", {GATE_UP, "feed_forward.router"}),
        ("gemma4_moe", "experts,router", {GATE_UP, DOWN, "router.proj"}),
    ],
)
def test_a_new_adapter_opens_in_peft(check, tiny_model, family, targets, adapted):
    model = tiny_model(family)
    adapter = check.train(model, "--targets", targets, "--rank", 3)
    reference = load_whole(model, adapter)
    tuner = reference.base_model
    names = tuner.targeted_module_names + tuner.targeted_parameter_names
    assert {".".join(n.removesuffix(".weight").split(".")[-2:]) for n in names} == adapted
    check.agrees(reference, model, adapter)


def test_dense_and_shared_layers_open_in_peft_when_listed_in_full(check, tiny_model):
    # PEFT shortens a list of 20 names or more.
    model = tiny_model("glm4_moe", num_hidden_layers=9)
    names = [f"layers.{layer}.mlp.{name}" for layer in range(1, 8) for name in SHARED]
    adapter = check.train(model, "--targets", ",".join(names))
    check.agrees(load_whole(model, adapter), model, adapter)


def test_dense_and_shared_layers_apply_under_their_short_names(check, tiny_model, make, tmp_path):
    model = tiny_model("glm4_moe")
    exact = make(model, target_modules=sorted(DENSE | SHARED))
    short = edited(exact, tmp_path / "short", target_modules=["gate_proj", "up_proj", "down_proj"])
    check.agrees(load(model, exact), model, short)


def random_pair(generator, name, a, b):
    shapes = {"A": a, "B": b}
    return {
        f"{PREFIX}{name}.lora_{key}.weight": 0.1 * torch.randn(shape, generator=generator)
        for key, shape in shapes.items()
    }


def save(folder, tensors, **config):
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 5, "lora_alpha": 7} | config
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def fused_adapter(folder, model, targets, swapped, **config):
    """An adapter, and the model with it merged. Unless PEFT has `swapped` the two, lora_A runs
    along a weight's middle axis and lora_B along its last."""
    merged, tensors, generator = load(model), {}, torch.Generator().manual_seed(3)
    for name, weight in merged.named_parameters():
        holder, _, last = name.rpartition(".")
        if not name.endswith(targets):
            continue
        experts, x, y = (weight.mT if swapped else weight).shape
        inner = ".base_layer" if last == "gate_up_proj" and len(targets) == 2 else ""
        pair = random_pair(generator, holder + inner, (experts * 5, x), (y, 5 * experts))
        a, b = pair.values()
        change = torch.einsum("yre,erx->exy", b.view(y, 5, experts), a.view(experts, 5, x))
        weight.data += 7 / 5 * (change.mT if swapped else change)
        tensors |= pair
    return save(folder, tensors, **parameters(*targets), **config), merged


# The hidden size is twice the experts' width, so gate_up_proj is square.
SQUARE = {"intermediate_size": 27}
OLD, BETWEEN, NEW = {}, {"peft_version": "0.19.0"}, {"peft_version": "0.19.1"}


@pytest.mark.parametrize(
    ("family", "targets", "config", "swapped"),
    [
        ("mixtral", (GATE_UP,), OLD, False),
        ("mixtral", (GATE_UP,), {"peft_version": "0.18.1"}, False),
        ("mixtral", (GATE_UP,), {"peft_version": "0.18.2.dev0@0123abc"}, False),
        ("mixtral", (GATE_UP,), BETWEEN, False),
        ("mixtral", (GATE_UP,), NEW, True),
        ("mixtral", (GATE_UP,), {"peft_version": "0.100.0.dev0@UNKNOWN"}, True),
        ("mixtral", (GATE_UP, DOWN), OLD, False),
        ("gpt_oss", (GATE_UP,), OLD, False),
        ("gpt_oss", (GATE_UP,), BETWEEN, True),
        ("gpt_oss", (GATE_UP,), NEW, False),
        # On transformers 4, these experts did not say that they are transposed.
        ("gpt_oss", (GATE_UP, DOWN), NEW, True),
        ("llama4", (GATE_UP,), OLD, False),
        ("llama4", (GATE_UP,), NEW, True),
    ],
)
def test_each_releases_layout_is_read(
    check, tiny_model, tmp_path, family, targets, config, swapped
):
    model = tiny_model(family, **SQUARE)
    adapter, merged = fused_adapter(tmp_path / "old", model, targets, swapped, **config)
    check.agrees(merged, model, adapter)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4"])
def test_an_old_layout_is_written_in_the_new(check, export, tiny_model, tmp_path, family):
    model = tiny_model(family, **SQUARE)
    old, merged = fused_adapter(tmp_path / "old", model, (GATE_UP,), False)
    new = export(model, "peft", adapter=old).output
    check.agrees(load_whole(model, new), model, old)
    check.agrees(merged, model, new)


@pytest.mark.parametrize("version", ["0.19.1.dev0@0123abc", "latest"])
def test_a_version_that_does_not_tell_the_layout_is_refused(check, tiny_model, tmp_path, version):
    model = tiny_model("mixtral", **SQUARE)
    adapter, _ = fused_adapter(tmp_path / "dev", model, (GATE_UP,), True, peft_version=version)
    assert "'peft_version'" in check.refusal(model, adapter)


NUMBERED = ("block_sparse_moe", "w1", "w3", "w2")
NAMED = ("mlp", "gate_proj", "up_proj", "down_proj")


def unfused_adapter(folder, model, spelling, rank_of=lambda name: 5, scale_of=None, **config):
    """As on transformers 4, and the model with it merged. A module of rank 0 gets no pair."""
    merged, tensors, generator = load(model), {}, torch.Generator().manual_seed(4)
    block, gate, up, down = spelling
    for index, layer in enumerate(merged.model.layers):
        if not hasattr(layer.mlp, "experts"):
            continue
        parts = {"gate": layer.mlp.gate.weight.data}
        for expert, weight in enumerate(layer.mlp.experts.gate_up_proj.data):
            matrices = (*weight.chunk(2), layer.mlp.experts.down_proj.data[expert])
            for name, matrix in zip((gate, up, down), matrices, strict=True):
                parts[f"experts.{expert}.{name}"] = matrix
        for part, matrix in parts.items():
            name = f"model.layers.{index}.{block}.{part}"
            if rank := rank_of(name):
                pair = random_pair(generator, name, (rank, matrix.shape[1]), (len(matrix), rank))
                a, b = pair.values()
                matrix.add_((scale_of(name) if scale_of else 7 / rank) * b @ a)
                tensors |= pair
    return save(folder, tensors, **{"target_modules": ["gate", *spelling[1:]]} | config), merged


@pytest.mark.parametrize(("family", "spelling"), [("mixtral", NUMBERED), ("qwen3_moe", NAMED)])
def test_pairs_of_single_experts_are_joined_as_peft_joins_them(
    check, export, tiny_model, tmp_path, family, spelling
):
    model = tiny_model(family, **({"mlp_only_layers": None} if family == "qwen3_moe" else {}))
    old, merged = unfused_adapter(tmp_path / "old", model, spelling)
    check.agrees(merged, model, old)
    noisy = edited(old, tmp_path / "noisy", lora_dropout=0.1)
    new = export(model, "peft", adapter=noisy).output
    check.agrees(load_whole(model, new), model, old)
    converted = peft.get_peft_model_state_dict(load(model, old))
    torch.testing.assert_close(weights(new), converted, rtol=0, atol=0)


def test_single_experts_keep_their_own_ranks_and_scales(check, tiny_model, tmp_path):
    def rank_of(name):
        if name.endswith((".gate", "3.w1")) or "layers.0" in name:
            return 0
        return 2 if name.endswith("2.w3") else 5

    model = tiny_model("mixtral")
    adapter, merged = unfused_adapter(
        tmp_path / "old",
        model,
        NUMBERED,
        rank_of,
        lambda name: (3 if name.endswith("w1") else 7) / rank_of(name) ** 0.5,
        target_modules=["w1", "w2", "w3"],
        exclude_modules=["3.w1"],
        layers_to_transform=[1],
        rank_pattern={"2.w3": 2},
        alpha_pattern={"w1": 3},
        use_rslora=True,
    )
    check.agrees(merged, model, adapter)
    assert "experts.4.w2" in check.refusal(model, edited(adapter, tmp_path / "a", without("4.w2")))
    narrowed = edited(adapter, tmp_path / "b", target_modules=["w1", "w3"])
    assert "does not target" in check.refusal(model, narrowed)
    fewer = tiny_model("mixtral", num_local_experts=4)
    assert "experts.4.w" in check.refusal(fewer, adapter)


FAULTS = {
    "unnamed experts": (None, {"target_parameters": ABSENT}, "would be left unused"),
    "one of two unnamed": (None, {"target_parameters": [DOWN]}, "would be left unused"),
    "missing experts": (without("layers.1.mlp"), {}, "layers.1.mlp.experts.gate_up_proj"),
    "another rank": (None, {"rank_pattern": {"down_proj": 4}}, "rank_pattern"),
    "a bias": (None, {"target_parameters": [GATE_UP + "_bias"]}, "'target_parameters' names"),
    "one name": (None, {"target_parameters": DOWN}, "must be a list"),
    "saved experts": (None, {"modules_to_save": ["experts"]}, "'modules_to_save'"),
}


@pytest.mark.parametrize(("tensors", "changes", "cause"), FAULTS.values(), ids=FAULTS)
def test_an_adapter_applies_whole_or_not_at_all(
    check, tiny_model, make, tmp_path, tensors, changes, cause
):
    model = tiny_model("gpt_oss")
    adapter = make(model, **parameters(GATE_UP, DOWN, modules=["q_proj"]))
    assert cause in check.refusal(model, edited(adapter, tmp_path / "bad", tensors, **changes))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--targets", "experts", "--dropout", 0.1], "--dropout does not go with"),
        (["--targets", "router", "--dropout", 0.1], "--dropout does not go with"),
        (["--targets", "down_proj"], "router, experts, experts.gate_up_proj, experts.down_proj"),
    ],
)
def test_wrong_flags_are_refused(graft, check, tiny_model, tmp_path, flags, cause):
    command = ("train", tiny_model("mixtral"), check.data, "-o", tmp_path / "out", *flags)
    assert cause in graft(*command, status=2).stderr


def test_inspect_tells_the_experts_rank(graft, tiny_model, make):
    config = parameters(GATE_UP, DOWN, "gate.weight", rank_pattern={"down_proj": 2})
    facts = json.loads(graft("inspect", make(tiny_model("mixtral"), **config), "--json").stdout)
    assert (facts["rank"], facts["adapted_modules"], facts["unread"]) == ([2, 5], 6, [])
    assert facts["targets"] == [DOWN, GATE_UP, "gate"]
