"""Tiny native libraries for the programs to call. They are built in the case's folder."""

import importlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

_EXTENSION = """
#include <Python.h>
#include <fcntl.h>
#include <sys/mman.h>
static long state;
extern long linked(void);
static PyObject *get(PyObject *self, PyObject *unused) {{ return PyLong_FromLong({expression}); }}
static PyObject *set(PyObject *self, PyObject *value) {{ state = PyLong_AsLong(value); Py_RETURN_NONE; }}
static PyMethodDef methods[] = {{{{"get", get, METH_NOARGS}}, {{"set", set, METH_O}}, {{NULL}}}};
static PyObject *item(PyObject *self, PyObject *key) {{ return get(self, key); }}
static PyObject *reduce(PyObject *self, PyObject *unused) {{ return Py_BuildValue("O()", Py_TYPE(self)); }}
static PyMethodDef members[] = {{{{"__reduce__", reduce, METH_NOARGS}}, {{NULL}}}};
static PyMappingMethods mapping = {{.mp_subscript = item}};
/* Its name leaves out the module, as in PyO3. */
static PyTypeObject Table = {{PyVarObject_HEAD_INIT(NULL, 0) "Table", sizeof(PyObject), .tp_as_mapping = &mapping,
    .tp_methods = members, .tp_new = PyType_GenericNew}};
static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "{name}", NULL, -1, methods}};
PyMODINIT_FUNC PyInit_{name}(void) {{
    PyObject *made = PyModule_Create(&module);
    PyModule_AddType(made, &Table);
    return made;
}}
"""


def library(name, source, *flags):
    path = Path(name).absolute()
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone", *flags], input=source, text=True, check=True
    )
    return path


def extension(name, expression, linked=None):
    """A module whose `get()` returns a C expression, as does `Table()[key]`. `set(n)` changes its `state`.

    `linked` is what the function `linked()` of a second library returns.
    """
    flags = [f"-I{sysconfig.get_path('include')}"]
    if linked is not None:
        library(f"lib{name}.so", f"long linked(void) {{ return {linked}; }}")
        flags += ["-L.", f"-l{name}", f"-Wl,-rpath,{os.getcwd()}"]
    library(f"{name}.so", _EXTENSION.format(name=name, expression=expression), *flags)
    importlib.invalidate_caches()
    return importlib.import_module(name)


def cython(name, source):
    if not os.path.exists(f"{name}.so"):
        Path(f"{name}.pyx").write_text(source)
        subprocess.run([sys.executable, "-m", "cython", "-3", f"{name}.pyx"], check=True)
        library(f"{name}.so", Path(f"{name}.c").read_text(), f"-I{sysconfig.get_path('include')}")
    importlib.invalidate_caches()
    return importlib.import_module(name)


def operator(namespace, expression):
    """Registers `scale(x)`, which tracing goes through, and which multiplies by a C++ expression."""
    home = Path(torch.__file__).parent
    source = f"""
    #include <fstream>
    #include <ATen/ops/mul.h>
    #include <torch/library.h>
    TORCH_LIBRARY({namespace}, m) {{ m.def("scale", [](const at::Tensor& x) {{ return at::mul(x, {expression}); }}); }}
    """
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
    if not os.path.exists(f"{namespace}.so"):  # Building takes seconds.
        Path("scale.cpp").write_text(source)
        subprocess.run(["c++", "-o", f"{namespace}.so", "scale.cpp", *flags], check=True)
    torch.ops.load_library(f"{namespace}.so")
