"""Damaged GGUF files get a quick, clear error, within 1 GB of memory."""

import resource
import struct

import pytest

U32, TEXT, ARRAY = 4, 8, 9
F32, Q8_0 = 0, 8


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def array(kind, count, payload=b""):
    return key("list", ARRAY, struct.pack("<IQ", kind, count) + payload)


def tensor(name, dimensions, offset, kind=F32):
    return text(name) + struct.pack(
        f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, kind, offset
    )


def file(keys=(), tensors=(), *, version=3, counts=None, data=256):
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + data)


ONE = struct.pack("<I", 1)
DAMAGED = {
    "it is empty": b"",
    "does not begin with 'GGUF'": b"<!DOCTYPE html>",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "version 1": file(version=1),
    "big-endian": file(version=3 << 24),
    "claims 4611686018427387904 tensors": file(counts=(2**62, 0)),
    "claims 18446744073709551615 metadata keys": file(counts=(0, 2**64 - 1)),
    "claims 1099511627776 bytes in a name": file([struct.pack("<Q", 2**40)]),
    "claims 8589934592 values in key 'list'": file([array(U32, 2**33)]),
    "ends within its header, at key 'list'": file([array(TEXT, 2**23)]),
    "ends within its header, at key 'name'": file([key("name", TEXT, struct.pack("<Q", 2**63))]),
    "nests arrays": file([array(ARRAY, 1)]),
    "unknown type 13": file([key("a", 13, ONE)]),
    "key 'a' appears twice": file([key("a", U32, ONE)] * 2),
    "not a power of two": file([key("general.alignment", U32, bytes(4))]),
    "has 5 dimensions": file(tensors=[tensor("a", [1] * 5, 0)]),
    "impossibly large": file(tensors=[tensor("a", [2**32, 2**32], 0)]),
    "type number 999": file(tensors=[tensor("a", [8], 0, 999)]),
    "not whole Q8_0 blocks": file(tensors=[tensor("a", [33], 0, Q8_0)]),
    "'a' reaches beyond": file(tensors=[tensor("a", [65], 0)]),
    "'b' reaches beyond": file(tensors=[tensor("b", [16], 2**64 - 32)]),
    "not aligned": file(tensors=[tensor("a", [8], 4)]),
    "'a' and 'b' overlap": file(tensors=[tensor("b", [8], 32), tensor("a", [9], 0)]),
    "tensor 'a' appears twice": file(tensors=[tensor("a", [8], 0), tensor("a", [8], 32)]),
    "lacks the key 'general.architecture'": file(),
}


@pytest.fixture
def refusal(graft, tmp_path):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))

    def run(content):
        path = tmp_path / "model.gguf"
        path.write_bytes(content)
        message = graft("inspect", path, status=2, preexec_fn=cap_memory).stderr
        assert str(path) in message
        return message

    return run


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_header(refusal, message):
    assert message in refusal(DAMAGED[message])


def test_the_most_values_that_a_header_may_hold_fit_in_memory(refusal):
    most = 2**23
    assert "lacks the key" in refusal(file([array(TEXT, most, text("sixteen bytes ..") * most)]))
    two = [array(U32, most, bytes(4 * most)), key("a", U32, ONE)]
    assert "more values than the limit" in refusal(file(two))


def test_a_file_cut_off_anywhere(refusal, convertible):
    content = convertible("llama").converted().read_bytes()
    for length in [6, 20, 100, 1000, 5000, 10000, len(content) // 2, len(content) - 40]:
        assert "is cut off" in refusal(content[:length])
