"""Tiny native libraries for the programs to call. They are built in the case's folder."""

import importlib
import os
import subprocess
import sysconfig
from pathlib import Path

_EXTENSION = """
#include <Python.h>
static long state;
extern long linked(void);
static PyObject *get(PyObject *self, PyObject *unused) {{ return PyLong_FromLong({expression}); }}
static PyObject *set(PyObject *self, PyObject *value) {{ state = PyLong_AsLong(value); Py_RETURN_NONE; }}
static PyMethodDef methods[] = {{{{"get", get, METH_NOARGS}}, {{"set", set, METH_O}}, {{NULL}}}};
static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "{name}", NULL, -1, methods}};
PyMODINIT_FUNC PyInit_{name}(void) {{ return PyModule_Create(&module); }}
"""


def library(name, source, *flags):
    path = Path(name).absolute()
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone", *flags], input=source, text=True, check=True
    )
    return path


def extension(name, expression, linked=None):
    """A module whose `get()` returns a C expression, and whose `set(n)` changes the `state` that it may use.

    `linked` is what the function `linked()` of a second library returns.
    """
    flags = [f"-I{sysconfig.get_path('include')}"]
    if linked is not None:
        library(f"lib{name}.so", f"long linked(void) {{ return {linked}; }}")
        flags += ["-L.", f"-l{name}", f"-Wl,-rpath,{os.getcwd()}"]
    library(f"{name}.so", _EXTENSION.format(name=name, expression=expression), *flags)
    importlib.invalidate_caches()
    return importlib.import_module(name)
