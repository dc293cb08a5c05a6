"""Small projects for the `build` kind."""

import zipfile
from pathlib import Path

SETUP = """
import os, subprocess, sys
from importlib.metadata import EntryPoint
from setuptools import Extension, setup

# Importing the plugins of other packages takes longer than this build.
load = EntryPoint.load
EntryPoint.load = lambda it: load(it) if it.module.startswith("setuptools") else lambda *_: None

print("MAX_JOBS is", os.environ.get("MAX_JOBS"))
objects = []
if os.path.exists("kernel.cu") and "bdist_wheel" in sys.argv:
    # Like many real projects, it carries on without its GPU part.
    command = ["nvcc", "-c", "-Xcompiler", "-fPIC", "kernel.cu", "-o", "kernel.o"]
    if subprocess.run(command).returncode == 0:
        subprocess.run(["objcopy", "-j", ".nv_fatbin", "--strip-all", "kernel.o"], check=True)
        objects = ["kernel.o"]
setup(
    name=%(name)r,
    version="1.2.3",
    description=open("README").read(),
    packages=[%(name)r],
    ext_modules=[Extension(%(name)r + ".native", ["native.c"], extra_objects=objects)],
)
"""
NATIVE = """
#include <Python.h>
static PyObject *answer(PyObject *self, PyObject *none) { return PyLong_FromLong(%s); }
static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", NULL, -1, methods};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"""


def c_project(folder, name="quickmath", answer="42", init="", kernel=None):
    (folder / name).mkdir(parents=True)
    (folder / name / "__init__.py").write_text(f"from .native import answer\n{init}\n")
    (folder / "setup.py").write_text(SETUP % {"name": name})
    (folder / "native.c").write_text(NATIVE % answer)
    (folder / "README").write_text("Quick sums")
    if kernel:
        (folder / "kernel.cu").write_text(kernel)
    return folder


def helper_wheel(folder, version):
    return wheel(folder, "helper", version, {"helper.py": f"version = {version}"})


def prebuilt(folder, init):
    """A wheel with a binary in it, for tests of what comes after compiling."""
    files = {"quickmath/__init__.py": init, "quickmath/lib.so": Path("/bin/true").read_bytes()}
    return wheel(folder, "quickmath", "1", files)


def wheel(folder, package, version, contents):
    path = folder / f"{package}-{version}-py3-none-any.whl"
    info = f"{package}-{version}.dist-info"
    files = {
        **contents,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
        archive.writestr(f"{info}/RECORD", "".join(f"{n},,\n" for n in [*files, f"{info}/RECORD"]))
    return path
