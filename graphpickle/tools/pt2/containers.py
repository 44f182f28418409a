"""The pytrees in which a program's inputs and outputs are arranged. torch imports any module that they name."""

import contextlib
import enum
import json
from typing import Any

from graphpickle._codec.plain_containers import OFFER, with_keys
from graphpickle._format.schema import Operand
from graphpickle._targets.table import Name
from graphpickle._targets.trust import Trust
from graphpickle.errors import MissingNameError, Phrase, UntrustedError
from graphpickle.tools.pt2.torch_private import is_registered_name

Spec = dict[str, Any]
"""A node of a TreeSpec in torch's JSON: a `type`, a `context` and `children_spec`."""


class Containers:
    """Imports what `trust` allows of one program's classes. With `plain`, the others become dicts and tuples."""

    def __init__(self, trust: Trust, *, plain: bool, runs_code: bool) -> None:
        self._trust, self._plain, self._runs_code = trust, plain, runs_code
        self._keys: set[Operand] = set()  # of the classes that have become dicts
        self.has_replaced = False

    def prepare(self, document: dict[str, Any]) -> None:
        for entry in document["graph_module"]["module_call_graph"]:
            for field in ("in_spec", "out_spec") if entry.get("signature") else ():
                protocol, spec = json.loads(entry["signature"][field])
                entry["signature"][field] = json.dumps((protocol, self._prepared(spec)))
        document["guards_code"] = [with_keys(guard, self._keys) for guard in document.get("guards_code", ())]

    def _prepared(self, spec: Spec) -> Spec:
        kind, context = spec["type"], spec["context"]
        children = [self._prepared(child) for child in spec["children_spec"]]
        class_name = context if kind == "collections.namedtuple" else kind
        if kind is not None and not self._is_available(class_name):
            self.has_replaced = True
            keys = None if class_name != kind else _keys(context, len(children))
            self._keys.update(keys or ())
            kind, context = "builtins.tuple" if keys is None else "builtins.dict", json.dumps(keys)
        elif not self._runs_code:
            self._check_context(kind, context)
        return {"type": kind, "context": context, "children_spec": children}

    def _is_available(self, class_name: str) -> bool:
        """The name is whatever the class was registered under. By convention that is its dotted name."""
        name = Name(*class_name.rpartition(".")[::2])
        is_trusted = self._trust.names_explicitly(name)
        if is_trusted and not is_registered_name(class_name):
            with contextlib.suppress(MissingNameError, UntrustedError):
                self._trust.resolve(name)
        if not is_registered_name(class_name):
            self._trust.import_packages_until(lambda: is_registered_name(class_name))
        if is_registered_name(class_name) or self._plain:
            return is_registered_name(class_name)
        if is_trusted or self._runs_code:
            raise MissingNameError(
                f"the class {class_name!r:.200} is not registered as a pytree here",
                remedy=Phrase("Import what registers it. ", OFFER),
            )
        error = UntrustedError([class_name])
        error.remedy = Phrase(error.remedy, " ", OFFER)
        raise error

    def _check_context(self, kind: str | None, context: Any) -> None:
        if kind == "collections.defaultdict":
            self._require(Name(context["default_factory_module"], context["default_factory_name"]))
        elif isinstance(context, str):
            with contextlib.suppress(json.JSONDecodeError):  # then its class reads it, or torch refuses it
                json.loads(context, object_hook=self._check_enum)

    def _check_enum(self, fields: dict[str, Any]) -> None:
        if "__enum__" in fields:
            name = Name(*fields["fqn"].partition(":")[::2])
            if not isinstance(self._require(name), enum.EnumMeta):
                raise UntrustedError([str(name)], problem=f"the enum {str(name)!r:.200} is of another kind")

    def _require(self, name: Name) -> object:
        if not self._trust.allows(name):
            raise UntrustedError([str(name)])
        return self._trust.resolve(name)


def _keys(context: object, children: int) -> list[str] | None:
    """The names of the children. For a dataclass they come before the list of the fields that are None."""
    try:
        parsed = json.loads(context) if isinstance(context, str) else context
    except json.JSONDecodeError:
        return None
    for names in (parsed, *parsed[:1]) if isinstance(parsed, list) else ():
        if isinstance(names, list) and all(type(name) is str for name in names) and len(set(names)) == children:
            return names
    return None
