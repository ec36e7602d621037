"""Lists the packages. Three lie outside tvm_ext/, and their links there do not survive a zip."""

from setuptools import find_packages, setup

OUTSIDE = ("rpc_configs", "schedules", "strategies")


def packages_in(*folders: str) -> list[str]:
    return find_packages(include=[x for folder in folders for x in (folder, f"{folder}.*")])


setup(
    packages=sorted({*packages_in("tvm_ext"), *(f"tvm_ext.{x}" for x in packages_in(*OUTSIDE))}),
    package_dir={"tvm_ext": "tvm_ext", **{f"tvm_ext.{name}": name for name in OUTSIDE}},
)
