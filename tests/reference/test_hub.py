"""Downloads from a mock hub, and the cache that is shared with huggingface_hub."""

import json
import os
import random
import signal
import ssl
import subprocess
import time
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from mock_hub import REPOSITORY, MockHub

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SIZE = 1 << 18
SETTINGS = {
    "config.json": b'{"model_type": "tiny"}',
    "generation_config.json": b"",
    "tokenizer.json": b'{"model": {}}',
    "chat_template.jinja": b"{{ messages }}",
    "additional_chat_templates/tool use #1.jinja": b"{{ tools }}",
}
NEEDED = SETTINGS | {WEIGHTS: random.Random(0).randbytes(SIZE)}
UNNEEDED = {
    name: name.encode()
    for name in [
        "README.md",
        "pytorch_model.bin",
        "consolidated.safetensors",
        "onnx/config.json",
        "onnx/model.onnx",
        "trainer_state.json",
    ]
}


@pytest.fixture
def hub():
    with MockHub(UNNEEDED | NEEDED) as server:
        yield server


@pytest.fixture
def cache(tmp_path):
    return tmp_path / ".cache/huggingface/hub"


@pytest.fixture
def start(build_dir, hub, tmp_path):
    def run(*flags, name=REPOSITORY, launcher=(), **variables):
        return subprocess.Popen(
            [*launcher, build_dir / "tests/hub_tool", name, *flags],
            env={"HOME": str(tmp_path), "HF_ENDPOINT": hub.url + "/", **variables},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return run


def finish(process, status=0):
    """The folder that was printed, and the messages."""
    output, messages = process.communicate(timeout=60)
    assert process.returncode == status, messages
    return Path(output.strip()), messages


@pytest.fixture
def fetch(start):
    return lambda *flags, status=0, **more: finish(start("--no-pauses", *flags, **more), status)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def shard(hub, names):
    del hub.files[WEIGHTS]
    hub.files[INDEX] = json.dumps({"weight_map": {f"w{n}": n for n in names}}).encode()
    return {INDEX: hub.files[INDEX]}


def wait_for_half_of_the_weights(hub, cache):
    assert hub.stalled.wait(30)
    for _ in range(3000):
        if [p.stat().st_size for p in cache.glob("*/blobs/*.incomplete")] == [SIZE // 2]:
            return
        time.sleep(0.01)
    pytest.fail("the first half never reached the disk")


def test_fetches_only_what_is_needed_and_only_once(hub, start, cache):
    folder, messages = finish(start())
    assert folder == cache / "models--org--tiny/snapshots" / hub.commit
    assert contents(folder) == NEEDED
    steps = [line.split(": ")[-1] for line in messages.splitlines() if "weights" in line]
    assert len(steps) > 1
    assert steps.index(f"{SIZE}/{SIZE}") == len(steps) - 1

    hub.requests.clear()
    assert finish(start()) == (folder, "")
    assert [request.name for request in hub.requests] == ["revision"]


def test_without_weights(fetch):
    assert contents(fetch("--without-weights")[0]) == SETTINGS
    assert "no complete copy" in fetch(status=2, HF_HUB_OFFLINE="1")[1]
    assert contents(fetch()[0]) == NEEDED


def test_fetches_the_indexed_shards(hub, fetch):
    shards = {"model-1.safetensors": b"one", "model-2.safetensors": b"two"}
    index = shard(hub, shards)
    hub.files |= shards
    folder, _ = fetch()
    assert contents(folder) == SETTINGS | index | shards
    assert fetch(HF_HUB_OFFLINE="1")[0] == folder
    (folder / "model-2.safetensors").resolve().unlink()
    assert "no complete copy" in fetch(status=2, HF_HUB_OFFLINE="1")[1]
    assert contents(fetch()[0]) == SETTINGS | index | shards


def test_huggingface_hub_reuses_our_download(hub, fetch, cache):
    folder, _ = fetch()
    hub.requests.clear()
    for offline in (True, False):
        options = {"cache_dir": cache, "endpoint": hub.url, "local_files_only": offline}
        theirs = snapshot_download(REPOSITORY, allow_patterns=list(NEEDED), token=False, **options)
        assert Path(theirs) == folder
    assert [request.name for request in hub.requests] == ["revision"]
    scan = scan_cache_dir(cache)
    assert not scan.warnings
    assert [(repo.nb_files, list(repo.refs)) for repo in scan.repos] == [(len(NEEDED), ["main"])]


@pytest.mark.parametrize("whole", [True, False])
def test_we_reuse_huggingface_hubs_download(hub, fetch, cache, whole):
    options = {"cache_dir": cache, "endpoint": hub.url, "token": False}
    if whole:
        snapshot_download(REPOSITORY, allow_patterns=list(NEEDED), **options)
    else:
        for name in NEEDED:
            hf_hub_download(REPOSITORY, name, **options)
    hub.requests.clear()
    assert contents(fetch(HF_HUB_OFFLINE="true")[0]) == NEEDED
    assert not hub.requests
    # A new commit has only the blobs to go by.
    hub.commit = "b" * 40
    assert contents(fetch()[0]) == NEEDED
    assert not hub.downloads()


def test_a_snapshot_without_its_template_is_not_complete(hub, fetch, cache):
    names = [name for name in NEEDED if name != "chat_template.jinja"]
    snapshot_download(
        REPOSITORY, allow_patterns=names, cache_dir=cache, endpoint=hub.url, token=False
    )
    assert "no complete copy" in fetch(status=2, HF_HUB_OFFLINE="1")[1]


def test_a_failed_update_leaves_the_old_snapshot_in_use(hub, fetch):
    old, _ = fetch()
    hub.commit = "b" * 40
    hub.files[WEIGHTS] = b"newer"
    hub.faults[WEIGHTS] = [500] * 6
    fetch(status=1)
    assert fetch(HF_HUB_OFFLINE="1")[0] == old
    assert contents(fetch()[0]) == NEEDED | {WEIGHTS: b"newer"}
    assert fetch(HF_HUB_OFFLINE="1")[0].name == hub.commit


def test_a_cut_off_blob_is_fetched_again(fetch):
    os.truncate(fetch()[0] / WEIGHTS, 10)
    assert contents(fetch()[0]) == NEEDED


def test_a_hub_that_is_down(hub, fetch, tmp_path):
    folder, _ = fetch()
    hub.stop()
    again, messages = fetch()
    assert again == folder
    assert "using the cached copy" in messages
    assert "trying again" not in messages
    assert "check the network" in fetch(status=1, HF_HOME=str(tmp_path / "empty"))[1]


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "~/h", "HF_HUB_CACHE": "~/c"}, "c"),
    ],
)
def test_cache_variables(fetch, tmp_path, variables, place):
    assert fetch(**variables)[0].parents[2] == tmp_path / place


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        (["drop", 500, "drop"], [0, SIZE // 2, SIZE // 2, SIZE * 3 // 4]),
        (["drop"] * 10, [SIZE - (SIZE >> n) for n in range(11)]),
        (["drop", "ignore range"], [0, SIZE // 2]),
        (["drop", "corrupt"], [0, SIZE // 2, 0]),
        (["silent"], [0, 0]),
    ],
)
def test_recovers(hub, fetch, faults, starts):
    hub.faults |= {"revision": [503], "tree": ["drop"], WEIGHTS: list(faults)}
    timeout = "1" if "silent" in faults else "30"
    assert contents(fetch(HF_HUB_DOWNLOAD_TIMEOUT=timeout)[0]) == NEEDED
    assert hub.ranges(WEIGHTS) == [f"bytes={start}-" if start else None for start in starts]


def limited(header):
    return (429, {"RateLimit": header, "RateLimit-Policy": '"fixed window";"api";q=500;w=300'})


@pytest.mark.parametrize(
    ("faults", "pauses"),
    [
        ([500, 502, 503, (429, {"Retry-After": "90"})], [0.5, 1, 2, 90]),
        ([limited('"api";r=0;t=55'), limited('"resolvers"; r=0; t=300')], [56, 301]),
        ([limited('"api";r=7;t=200, "pages";r=0;t=20')], [21]),
        ([limited('"api";r=0;t=86400'), (503, {"Retry-After": "86400"})], [301, 301]),
        # With no time named, they outlast a window of five minutes.
        ([429, limited(""), limited('"api";r=0;t=-1'), limited("r=0"), 429], [10, 20, 40, 80, 160]),
    ],
)
def test_pauses_double_unless_the_hub_names_one(hub, fetch, faults, pauses):
    hub.faults |= {"revision": list(faults), WEIGHTS: list(faults)}
    folder, messages = fetch()
    assert contents(folder) == NEEDED
    said = [float(line.split()[-2]) for line in messages.splitlines() if "trying again" in line]
    assert said == 2 * pauses
    assert f"slept {2000 * sum(pauses):.0f} ms" in messages


def test_an_expired_token_does_not_bar_a_public_model(hub, fetch, cache):
    cache.parent.mkdir(parents=True)
    (cache.parent / "token").write_text("old")
    hub.expired.add("old")
    folder, messages = fetch()
    assert contents(folder) == NEEDED
    assert messages.count('refused your token (HTTP 401, "User Access Token is expired")') == 1
    assert {r.authorization for r in hub.requests if r.name in NEEDED} == {None}


@pytest.mark.parametrize("closed", ["revision", WEIGHTS])
def test_an_expired_token_is_named_where_one_is_needed(hub, fetch, closed):
    hub.expired.add("old")
    hub.faults[closed] = [401]
    error = fetch(status=2, HF_TOKEN="old")[1].splitlines()[-1]
    assert "renew your token" in error
    assert "User Access Token is expired" in error


def test_the_token_can_be_withheld(hub, fetch):
    variables = {"HF_TOKEN": "secret", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    hub.faults[WEIGHTS] = [401]
    assert "unset HF_HUB_DISABLE_IMPLICIT_TOKEN" in fetch(status=2, **variables)[1]
    assert contents(fetch(**variables)[0]) == NEEDED
    assert {request.authorization for request in hub.requests} == {None}


@pytest.mark.parametrize(("code", "status"), [(400, 1), (403, 2), (404, 2), (429, 1)])
def test_the_hubs_own_words_are_shown(hub, fetch, code, status):
    hub.faults[WEIGHTS] = [(code, {"X-Error-Message": "Awaiting a review\x1b[2J"})] * 6
    assert '"Awaiting a review?[2J"' in fetch(status=status)[1].splitlines()[-1]


@pytest.mark.parametrize(
    ("faults", "starts"),
    [([], [0, 100_000, 200_000]), (["", "drop", 500], [0, 100_000, 150_000, 150_000, 250_000])],
)
def test_a_large_file_comes_in_ranges(hub, fetch, faults, starts):
    hub.max_answer_bytes = 100_000
    hub.faults[WEIGHTS] = list(faults)
    folder, messages = fetch("--small-requests")
    assert contents(folder) == NEEDED
    assert hub.ranges(WEIGHTS) == [f"bytes={n}-{min(n + 100_000, SIZE) - 1}" for n in starts]
    assert hub.ranges("config.json") == [None]
    assert ("trying again" in messages) == bool(faults)


def test_a_large_file_from_a_mirror_that_knows_no_ranges(hub, fetch):
    hub.faults[WEIGHTS] = ["ignore range"]
    assert contents(fetch("--small-requests")[0]) == NEEDED
    assert len(hub.ranges(WEIGHTS)) == 1


@pytest.mark.parametrize(
    ("fault", "status", "attempts", "message"),
    [
        (500, 1, 6, "HTTP 500; check the network"),
        (400, 1, 1, "HTTP 400"),
        (401, 2, 1, "set HF_TOKEN"),
        (403, 2, 1, "accept its terms"),
        (404, 2, 1, "check the spelling"),
        ("drop, ignore range", 1, 6, "check the network"),
        ("corrupt", 1, 2, "does not have the hash"),
        ("too long", 1, 1, f"longer than the {SIZE} bytes"),
    ],
)
def test_gives_up(hub, fetch, cache, fault, status, attempts, message):
    hub.faults[WEIGHTS] = [fault] * 20
    assert message in fetch(status=status)[1].splitlines()[-1]
    assert len(hub.ranges(WEIGHTS)) == attempts
    assert not list(cache.glob(f"*/snapshots/*/{WEIGHTS}"))
    hub.faults.clear()
    assert contents(fetch()[0]) == NEEDED


def test_a_killed_download_is_resumed(hub, start, cache):
    hub.faults[WEIGHTS] = ["stall"]
    process = start()
    wait_for_half_of_the_weights(hub, cache)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert contents(finish(start())[0]) == NEEDED
    assert hub.ranges(WEIGHTS) == [None, f"bytes={SIZE // 2}-"]


def test_two_processes_download_once(hub, start, cache):
    hub.faults[WEIGHTS] = ["stall"]
    first = start()
    wait_for_half_of_the_weights(hub, cache)
    second = start()
    assert "waiting for another download" in second.stderr.readline()
    hub.release.set()
    assert contents(finish(first)[0]) == contents(finish(second)[0]) == NEEDED
    assert hub.ranges(WEIGHTS) == [None]


def test_a_model_too_large_for_the_disk_is_refused_before_it_starts(hub, fetch):
    hub.listed[WEIGHTS] = {"size": 10**18}
    assert "make room or set HF_HOME" in fetch(status=1)[1]
    assert WEIGHTS not in hub.downloads()


def test_a_write_that_fails_keeps_what_has_arrived(hub, fetch):
    ten_blocks = ["/bin/sh", "-c", 'trap "" XFSZ; ulimit -f 10; exec "$@"', "sh"]
    assert ".incomplete: File too large" in fetch(status=1, launcher=ten_blocks)[1]
    assert contents(fetch()[0]) == NEEDED
    assert hub.ranges(WEIGHTS) == [None, "bytes=5120-"]


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_stays_with_the_endpoint(hub, fetch, cache, source):
    cache.parent.mkdir(parents=True)
    (cache.parent / "token").write_text("from-file\n")
    with MockHub(NEEDED) as storage:
        hub.faults |= {"config.json": [hub.url], WEIGHTS: [storage.url] * 2}
        storage.faults[WEIGHTS] = ["drop"]
        folder, _ = fetch(**({"HF_TOKEN": "from-variable"} if source == "variable" else {}))
    assert contents(folder) == NEEDED
    assert {request.authorization for request in hub.requests} == {f"Bearer from-{source}"}
    assert [request.authorization for request in storage.requests] == [None, None]
    assert storage.ranges(WEIGHTS) == [None, f"bytes={SIZE // 2}-"]


def test_certificates_are_checked(hub, fetch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext"
    names = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with MockHub(NEEDED, tls) as secure:
        assert "certificate" in fetch(status=1, HF_ENDPOINT=secure.url)[1]
        secure.faults[WEIGHTS] = [hub.url]
        fetch(status=1, HF_ENDPOINT=secure.url, SSL_CERT_FILE=str(certificate))
        assert not hub.requests, "followed a redirect from https to http"
        assert WEIGHTS in secure.downloads()
        folder, _ = fetch(HF_ENDPOINT=secure.url, CURL_CA_BUNDLE=str(certificate))
    assert contents(folder) == NEEDED


@pytest.mark.parametrize("field", ["commit", "hash", "template", "shard"])
def test_the_servers_names_cannot_leave_the_cache(hub, fetch, tmp_path, field):
    # Deep enough that a name which did climb out would still land in this test's folder.
    cache = tmp_path / "a/b/c/d/e/cache"
    outside = "../../../../../outside"
    if field == "commit":
        hub.commit = outside.ljust(40, "a")
    elif field == "hash":
        hub.listed["config.json"] = {"oid": outside.ljust(40, "a")}
    elif field == "template":
        hub.files[f"additional_chat_templates/{outside}.jinja"] = b"text"
    else:
        hub.files[outside] = b"text"
        shard(hub, [outside])
    status, message = {
        "commit": (1, "did not answer as a model hub does"),
        "hash": (2, "no valid hash for config.json"),
        "template": (1, "leaves the model's folder"),
        "shard": (2, "not a file in the model's folder"),
    }[field]
    assert message in fetch(status=status, HF_HUB_CACHE=str(cache))[1]
    assert not list(tmp_path.rglob("outside*"))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["config.json", "pytorch_model.bin"], "call save_pretrained"),
        (["tiny.Q8_0.gguf"], "name one of them:\n  org/tiny:tiny.Q8_0.gguf"),
        ([WEIGHTS], "has no config.json"),
    ],
)
def test_an_unusable_repository_is_refused_before_any_download(hub, fetch, names, message):
    hub.files = dict.fromkeys(names, b"{}")
    assert message in fetch(status=2)[1]
    assert not hub.downloads()


SINGLE = {"tiny-Q8_0.gguf": b"eight"}
SPLIT = {f"Q4 K/tiny-0000{n}-of-00003.gguf": b"part %d" % n for n in (1, 2, 3)}


@pytest.mark.parametrize("files", [SINGLE, SPLIT])
def test_fetches_a_gguf_file_with_its_shards_and_nothing_else(hub, fetch, cache, files):
    hub.files |= SINGLE | SPLIT
    file = max(files)
    name = f"{REPOSITORY}:{file}"
    assert f"{name} is not a file here" in fetch(name=name, status=2, HF_HUB_OFFLINE="1")[1]
    snapshot = cache / "models--org--tiny/snapshots" / hub.commit
    # The tokenizer is inside it.
    assert fetch("--without-weights", name=name)[0] == snapshot / file
    assert contents(snapshot) == files

    hub.requests.clear()
    assert fetch(name=name, HF_HUB_OFFLINE="1")[0] == snapshot / file
    theirs = hf_hub_download(REPOSITORY, file, cache_dir=cache, local_files_only=True)
    assert Path(theirs) == snapshot / file
    assert not hub.requests
    (snapshot / min(files)).resolve().unlink()
    assert "no complete copy" in fetch(name=name, status=2, HF_HUB_OFFLINE="1")[1]
    fetch(name=name)
    assert hub.downloads() == [min(files)]
    hub.stop()
    assert fetch(name=name)[0] == snapshot / file


def test_we_reuse_huggingface_hubs_gguf_file(hub, fetch, cache):
    hub.files = SINGLE | SPLIT
    for file in SPLIT:
        theirs = hf_hub_download(REPOSITORY, file, cache_dir=cache, endpoint=hub.url, token=False)
    assert fetch(name=f"{REPOSITORY}:{file}", HF_HUB_OFFLINE="1")[0] == Path(theirs)


@pytest.mark.parametrize(
    ("name", "flags"),
    [(REPOSITORY, []), (REPOSITORY, ["--without-weights"]), (f"{REPOSITORY}:tiny.gguf", [])],
)
def test_a_repositorys_gguf_files_are_listed(hub, fetch, name, flags):
    hub.files = SINGLE | SPLIT | {"config.json": b"{}", "mmproj-F16.gguf": b"vision"}
    listed = [line.strip() for line in fetch(*flags, name=name, status=2)[1].splitlines()[1:]]
    assert listed == [f"{REPOSITORY}:{min(SPLIT)}", f"{REPOSITORY}:{min(SINGLE)}"]
    assert not hub.downloads()


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (min(SPLIT), f"lacks {max(SPLIT)}"),
        ("Q8_0", "give the file's whole name"),
        ("../tiny.gguf", "names no GGUF file"),
    ],
)
def test_an_unusable_gguf_name_is_refused_before_any_download(hub, fetch, file, message):
    hub.files = dict(sorted(SPLIT.items())[:2])
    assert message in fetch(name=f"{REPOSITORY}:{file}", status=2)[1]
    assert not hub.downloads()


def test_a_mistyped_gguf_path_is_not_looked_up(hub, start, tmp_path):
    (tmp_path / "models").mkdir()
    assert "No such file" in finish(start(name="models/tiny.gguf"), 2)[1]
    assert not hub.requests


def test_a_shard_that_the_hub_lacks(hub, fetch):
    shard(hub, ["model-1.safetensors"])
    assert "model-1.safetensors, which the hub does not have" in fetch(status=2)[1]


def test_a_local_folder_wins_and_a_mistyped_one_is_named(hub, start, tmp_path):
    (tmp_path / REPOSITORY).mkdir(parents=True)
    assert finish(start())[0] == Path(REPOSITORY)
    assert not hub.requests
    assert "org/tinny is not a folder here" in finish(start(name="org/tinny"), 2)[1]


@pytest.mark.parametrize("name", ["HF_ENDPOINT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_malformed_variable_is_named(fetch, name):
    assert f"{name} is 'soon'" in fetch(status=2, **{name: "soon"})[1]
