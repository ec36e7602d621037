"""The bundle's `__main__.py`: unpacks it, and starts the run with its libraries on the paths."""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(sys.argv[0]) as archive:
        wanted = json.loads(archive.read("bundle.json"))["python"]
        if wanted != "{}.{}".format(*sys.version_info):
            print(f"this bundle is for Python {wanted}: make one with --python", file=sys.stderr)
            return 2
        archive.extractall(folder)
        site = Path(folder, "site")
        added = {"PYTHONPATH": site, "LD_LIBRARY_PATH": site / "tvm/lib"}
        settings = {
            name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))
            for name, path in added.items()
        }
        settings["TVM_EXT_CACHE"] = f"{folder}/cache"
        command = [sys.executable, "-m", "tvm_ext.bundle.run", folder, os.getcwd(), *sys.argv[1:]]
        return subprocess.call(command, env=os.environ | settings, cwd=folder)


if __name__ == "__main__":
    sys.exit(main())
