"""The RDMA providers' rules, and what follows their failure, on tests/mock_libfabric.cc."""

import shutil

import pytest
import tiny_models
from edited_models import load
from servers import assert_greedy

PROMPT = list(range(10, 50))
GOES_ON = "going on with tcp"


@pytest.fixture
def model(tiny_model):
    return tiny_model("mistral", max_position_embeddings=200_000)


@pytest.fixture
def shelf(model, tiny_adapter, tmp_path):
    for name in "ab":
        shutil.copytree(tiny_adapter(model), tmp_path / "shelf" / name)
    return tmp_path / "shelf"


@pytest.fixture
def mock(build_dir):
    def variables(providers, fault=""):
        folder = str(build_dir / "tests/mock_libfabric")
        return {"LD_LIBRARY_PATH": folder, "MOCK_PROVIDERS": providers, "MOCK_FAULT": fault}

    return variables


def check(served, model, adapter):
    answer = served.complete(adapter.name, PROMPT)
    assert_greedy(load(model, adapter), PROMPT, answer.choices[0])


@pytest.mark.parametrize("provider", ["verbs", "efa"])
def test_read_only_memory_is_read_over_rdma(store, serve, model, shelf, mock, provider):
    env = mock(provider) | {"FI_MR_CACHE_MONITOR": "userfaultfd"}
    peer = store(shelf, "--fabric", provider, env=env)
    check(serve(model, "--fabric", provider, "--peer", peer.address, env=env), model, shelf / "a")
    assert f"mock {provider}: registered read-only memory" in peer.log.read_text()
    assert "writable" not in peer.log.read_text()


@pytest.mark.parametrize("fault", ["domain", "register", "endpoint"])
def test_a_store_goes_on_to_tcp(store, serve, model, shelf, mock, fault):
    peer = store(shelf, env=mock("efa,verbs", fault))
    served = serve(model, "--peer", peer.address, env=mock("efa,verbs"))
    for name in "ab":
        check(served, model, shelf / name)


@pytest.mark.parametrize(("trainers", "servers"), [("register", ""), ("", "read")])
def test_a_trainer_goes_on_to_tcp(job, serve, model, mock, monkeypatch, trainers, servers):
    served = serve(model, env=mock("efa", servers))
    for name, value in mock("efa", trainers).items():
        monkeypatch.setenv(name, value)
    small = job(model, tiny_models.random_rows(model))
    log = small.run("run", "--steps", 3, "--publish", served.url, "--publish-every", 1).stderr
    assert log.count("provider efa failed") == log.count(GOES_ON) == 1
    assert "cannot publish" not in log
    check(served, model, small.folder / "run")


def test_a_provider_that_was_named_is_not_given_up(store, serve, model, shelf, mock):
    peer = store(shelf, "--fabric", "verbs", env=mock("verbs", "register"))
    served = serve(model, "--peer", peer.address, env=mock("verbs"))
    error = served.refusal("/v1/load_lora_adapter", {"lora_name": "a"}, status=502)
    assert "cannot register memory" in error["message"]


@pytest.mark.parametrize(
    ("stores", "servers"), [("domain", ""), ("", "domain"), ("", "register"), ("", "read")]
)
def test_the_side_that_failed_says_so_once(store, serve, model, shelf, mock, stores, servers):
    peer = store(shelf, env=mock("efa,verbs", stores))
    served = serve(model, "--peer", peer.address, env=mock("efa,verbs", servers))
    for name in "ab":
        check(served, model, shelf / name)
    log = (peer if stores else served).log.read_text()
    assert log.count("going on with verbs") == log.count(GOES_ON) == 1
