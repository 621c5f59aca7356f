"""Runs a command in namespaces of its own, where a pair of virtual interfaces joins its network,
at NEAR, to a second one called "far", at FAR."""

import json

NEAR, FAR = "10.77.0.1", "10.77.0.2"
SCRIPT = f"""
set -e
mount -t tmpfs none /run
ip netns add far
ip link add here type veth peer name there netns far
ip addr add {NEAR}/24 dev here
ip -n far addr add {FAR}/24 dev there
for link in lo here; do ip link set $link up; done
for link in lo there; do ip -n far link set $link up; done
"$@"
ip -json -stats link show here > "$COUNTS"
"""


class TwoNetworks:
    def __init__(self, folder):
        self.counts = folder / "counts.json"
        alone = ("unshare", "--user", "--map-root-user", "--net", "--mount")
        self.prefix = (*alone, "env", f"COUNTS={self.counts}", "sh", "-c", SCRIPT, "sh")

    def received_bytes(self):
        """From the far side, once the command has ended."""
        (link,) = json.loads(self.counts.read_text())
        return link["stats64"]["rx"]["bytes"]
