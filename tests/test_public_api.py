"""The public names and signatures. A program written against a release keeps working, so lines are only added.

To record new ones: `python -m tests.test_public_api > tests/public_api.txt`.
"""

import inspect
from pathlib import Path

import graphpickle


def signature_of(function):
    signature = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(parameters))


def public_api():
    for name in sorted(set(graphpickle.__all__) - {"__version__"}):
        value = getattr(graphpickle, name)
        if isinstance(value, type) and issubclass(value, Exception):
            yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
            continue
        yield name + signature_of(value)
        for member, found in inspect.getmembers(value) if isinstance(value, type) else ():
            if not member.startswith("_") and (callable(found) or isinstance(found, property)):
                yield f"{name}.{member}{signature_of(found) if callable(found) else ''}"


def test_names_and_signatures_are_as_recorded():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*public_api(), sep="\n")
