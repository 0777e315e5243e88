"""Holds the stand-in and the product against NVIDIA's real Python bindings, which import beside empty libraries."""

import ast
import importlib
import importlib.util
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from enum import Enum
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock
from platformdirs import user_cache_path

from tests.engines.gpu.standins import standins_fixture  # noqa: F401
from tests.servers import ROOT

REQUIREMENTS = {
    "8.6": "tensorrt-bindings==8.6.1",
    "10.3": "tensorrt-cu12-bindings==10.3.0",
    "10.13": "tensorrt-cu12-bindings==10.13.3.9",
    "11.4.1": "tensorrt-cu13-bindings==11.4.0.106",  # PyPI has no 11.4.1, which is a release for JetPack
}
ENGINES = ROOT / "engines"
CACHE = Path(os.environ.get("STANDIN_CACHE") or user_cache_path("abreast-standins"))

# What the product calls each kind of object, where it does not go through `trt`.
VARIABLES = {
    "builder": "Builder",
    "config": "IBuilderConfig",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "layer": "ILayer",
    "tensor": "ITensor",
    "profile": "IOptimizationProfile",
    "runtime": "Runtime",
    "engine": "ICudaEngine",
    "context": "IExecutionContext",
}

DESCRIBE = """
import json, tensorrt_bindings as trt
names = {}
def describe(owner, prefix):
    for name in dir(owner):
        value = getattr(owner, name, None)
        if name.startswith("_"):
            continue
        elif hasattr(type(value), "__members__"):
            names[prefix + name] = int(value)
        elif isinstance(value, property):
            names[prefix + name] = "read-only" if value.fset is None else "writable"
        else:
            names[prefix + name] = value.__doc__ if callable(value) else None
            if isinstance(value, type) and prefix.count(".") < 2:
                describe(value, prefix + name + ".")
describe(trt, "")
print(json.dumps(names))
"""


def output_of(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=120, **options).stdout


def fetch(requirement, folder):
    python = sys.executable if importlib.util.find_spec("pip") else "python3"
    version = "{}.{}".format(*sys.version_info)
    options = ("--no-deps", "--only-binary=:all:", "--python-version", version, "--retries", "1", "--timeout", "15")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        output_of(python, "-m", "pip", "download", *options, "--dest", scratch, requirement)
        draft = Path(scratch, "draft")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(draft)
        module = draft / "tensorrt_bindings" / "tensorrt.so"
        symbols = re.findall(r" U (?!_?Py|dl)(\w+)$", output_of("nm", "-D", "--undefined-only", module), re.MULTILINE)
        source = "".join(f"void {symbol}(void) {{}}\n" for symbol in symbols)
        for library in re.findall(r"\[(libnv\S+)\]", output_of("readelf", "-d", module)):
            output_of("cc", "-shared", "-fPIC", "-xc", "-", "-o", draft / library, input=source)
        draft.rename(folder)


@cache
def real_names(version):
    """By dotted name: an enumerator's value, whether a property is writable, or a function's documentation."""
    if version == "8.6" and sys.version_info >= (3, 12):
        pytest.skip("TensorRT 8.6 has no bindings for Python 3.12")
    folder = CACHE / f"tensorrt-{version}-{sys.implementation.cache_tag}"
    try:
        CACHE.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                fetch(REQUIREMENTS[version], folder)
    except (OSError, subprocess.SubprocessError) as error:
        reason = f"cannot fetch {REQUIREMENTS[version]}: {str(getattr(error, 'stderr', None) or error)[-300:]}"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    environment = {**os.environ, "LD_LIBRARY_PATH": str(folder), "PYTHONPATH": str(folder)}
    return json.loads(output_of(sys.executable, "-c", DESCRIBE, env=environment))


def standin_names(standins, version):
    standins(version)
    names = {}

    def describe(owner, prefix):
        is_enumeration = isinstance(owner, type) and issubclass(owner, Enum)
        for name in owner.__members__ if is_enumeration else vars(owner):
            if not name.startswith("_"):
                names[prefix + name] = value = getattr(owner, name)
                if isinstance(value, type):
                    describe(value, f"{prefix}{name}.")

    describe(importlib.import_module("tensorrt"), "")
    return names


def product_names():
    """Every attribute that the modules which drive TensorRT take from it or from one of its objects."""
    names = set()
    for path in [
        *ENGINES.glob("tensorrt/*.py"),
        *ENGINES.glob("gpu/*.py"),
        ENGINES / "dla" / "builder.py",
        ENGINES / "dla" / "refusals.py",
    ]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.Attribute) or node.attr.startswith("_"):
                continue
            owner, _, rest = re.sub(r"^self\._?", "", ast.unparse(node)).partition(".")
            if owner in ("trt", "import_tensorrt()") and "__" not in rest:
                names.add(rest)
            elif owner in VARIABLES and rest == node.attr and path.name != "engine.py":
                names.add(f"{VARIABLES[owner]}.{rest}")
    return names


@pytest.mark.parametrize("version", REQUIREMENTS)
def test_the_standin_has_only_real_names_values_and_parameters(standins, version):
    real, names = real_names(version), standin_names(standins, version)
    assert len(names) > 80
    assert names.keys() - real.keys() == set()
    for name, value in names.items():
        if isinstance(real[name], int):
            assert int(value) == real[name], name
        elif real[name] == "read-only" and name.startswith("ITensor."):
            assert isinstance(value, property), name
        elif inspect.isfunction(value):
            signature = re.search(r"\((self: .*)\) -> ", real[name])[1]
            assert list(inspect.signature(value).parameters) == re.findall(r"(?:^|, )(\w+): ", signature), name


@pytest.mark.parametrize("version", REQUIREMENTS)
def test_the_standin_lacks_a_name_only_where_the_real_one_does(standins, version):
    known = set().union(*(standin_names(standins, other) for other in REQUIREMENTS))
    assert known & real_names(version).keys() == standin_names(standins, version).keys()


def test_the_product_uses_only_names_that_the_standin_has(standins):
    """The engines' tests run on each version of the stand-in. This also covers the lines that they do not reach."""
    used = product_names()
    assert {"BuilderFlag.DIRECT_IO", "IBuilderConfig.can_run_on_DLA", "ITensor.set_dynamic_range"} <= used
    assert used - set().union(*(standin_names(standins, version) for version in REQUIREMENTS)) == set()
