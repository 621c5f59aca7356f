"""wheel_notices.py IN OUT adds the copyright files of the libraries that a wheel holds."""

import json
import shutil
import sys
from pathlib import Path

import nanobind
from auditwheel.wheeltools import InWheel

# These are compiled in, so the wheel's bill of materials does not list them.
HEADER_PACKAGES = ("libboost1.81-dev", "libcli11-dev", "libhwy-dev", "nlohmann-json3-dev")


def main() -> None:
    nanobind_licence = next(Path(nanobind.__file__).parents[1].glob("nanobind-*/**/LICENSE"))
    with InWheel(Path(sys.argv[1]), Path(sys.argv[2])) as root:
        (info,) = root.glob("*.dist-info")
        bill = json.loads((info / "sboms" / "auditwheel.cdx.json").read_text())
        bundled = {part["name"] for part in bill["components"] if "pypi/" not in part["purl"]}
        folder = info / "licenses" / "bundled"
        # Debian's files refer to these texts.
        shutil.copytree("/usr/share/common-licenses", folder / "common-licenses")
        shutil.copy(nanobind_licence, folder / "nanobind")
        for package in (*bundled, *HEADER_PACKAGES):
            shutil.copy(f"/usr/share/doc/{package}/copyright", folder / package)


if __name__ == "__main__":
    main()
