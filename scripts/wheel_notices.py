"""wheel_notices.py IN OUT [PREFIX] adds the copyright files of the libraries that a wheel holds.

Those are Debian's, or else from the conda environment PREFIX.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import nanobind
from auditwheel.wheeltools import InWheel

# These are compiled in, so no file of the wheel tells of them.
DEBIAN_COMPILED_IN = ("libboost1.81-dev", "libcli11-dev", "libhwy-dev", "nlohmann-json3-dev")
CONDA_COMPILED_IN = ("cli11", "libboost-headers", "libstdcxx", "nlohmann_json", "yaml-cpp-static")
NOTICE = re.compile(r"share/licenses/.*|share/doc/.*/LICEN[CS]E[^/]*")


def add_debians(info: Path, folder: Path) -> None:
    bill = json.loads((info / "sboms" / "auditwheel.cdx.json").read_text())
    bundled = {part["name"] for part in bill["components"] if "pypi/" not in part["purl"]}
    for package in (*bundled, *DEBIAN_COMPILED_IN):
        shutil.copy(f"/usr/share/doc/{package}/copyright", folder / package)


def add_condas(root: Path, prefix: Path, folder: Path) -> None:
    records = (json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json"))
    packages = {record["name"]: record for record in records}
    owners = {file: name for name, record in packages.items() for file in record["files"]}
    # scripts/setup makes this copy.
    owners["lib/libgcc_hwy.so.1"] = "libgcc"
    # auditwheel puts a hash in each name.
    files = (re.sub(r"-[0-9a-f]{8}(?=\.)", "", path.name) for path in root.glob("*.libs/*"))
    for name in {*(owners[f"lib/{file}"] for file in files), *CONDA_COMPILED_IN}:
        record = packages[name]
        notices = [prefix / file for file in record["files"] if NOTICE.fullmatch(file)]
        unpacked = Path(record["extracted_package_dir"], "info", "licenses")
        notices += filter(Path.is_file, unpacked.rglob("*"))
        if not notices:
            sys.exit(f"wheel: {name} has no licence in {unpacked}; remove {prefix}, and try again")
        (folder / name).mkdir()
        for notice in notices:
            shutil.copy(notice, folder / name)
        origin = f"conda-forge's {record['fn']}, whose recipe names the source: {record['license']}"
        (folder / name / "ORIGIN").write_text(origin + "\n")


def main() -> None:
    nanobind_licence = next(Path(nanobind.__file__).parents[1].glob("nanobind-*/**/LICENSE"))
    with InWheel(Path(sys.argv[1]), Path(sys.argv[2])) as root:
        (info,) = root.glob("*.dist-info")
        folder = info / "licenses" / "bundled"
        # Debian's files and GCC's exception refer to these texts.
        shutil.copytree("/usr/share/common-licenses", folder / "common-licenses")
        shutil.copy(nanobind_licence, folder / "nanobind")
        if len(sys.argv) > 3:
            add_condas(root, Path(sys.argv[3]), folder)
        else:
            add_debians(info, folder)


if __name__ == "__main__":
    main()
