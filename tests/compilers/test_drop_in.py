"""What callers of torch's GraphPickler rely on: their own types, its hook, and its place in torch."""

import fractions
import io
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch._inductor.codecache import BypassFxGraphCache, compiled_fx_graph_hash
from torch._subclasses import FakeTensorMode
from torch.fx import _graph_pickler
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import graphpickle as gp
from graphpickle._codec.builtin import CODECS
from tests.support.payloads import with_text_replaced
from tests.support.processes import run_python
from tests.support.round_trips import holding, round_trip

MAGIC = gp.dumps(None)[:8]


class Handle:
    """A class of someone else's, which holds what cannot be saved."""

    def __init__(self, number):
        self.number, self.lock = number, threading.Lock()

    def __reduce__(self):
        return Handle, (self.number,)


class Registered(Handle):
    pass


gp.register_type(Registered, lambda handle: {"number": handle.number}, lambda values: Registered(**values))


def new_mode():
    return FakeTensorMode(shape_env=ShapeEnv())


def test_a_registered_type_is_kept_anywhere_and_needs_no_trust():
    gm = holding(first=Registered(torch.ones(2)))
    gm.second = gm.meta["custom"] = gm.first
    assert gp.untrusted_names(gp.dumps(gm)) == []
    loaded = round_trip(gm)
    assert type(loaded.first) is Registered and loaded.first is loaded.second is loaded.meta["custom"]


@pytest.mark.slow
def test_registering_in_the_loading_process_is_the_trust():
    register = "graphpickle.register_type(Fraction, Fraction.as_integer_ratio, lambda ratio: Fraction(*ratio))"
    start = "import sys, graphpickle; from fractions import Fraction"
    payload = bytes.fromhex(run_python(f"{start}; {register}; print(graphpickle.dumps(Fraction(1, 3)).hex())"))
    assert gp.untrusted_names(payload) == ["fractions.Fraction"]
    with pytest.raises(gp.UntrustedError, match=r"fractions\.Fraction.*register_type"):
        gp.loads(payload)
    with pytest.raises(gp.MissingNameError, match="register_type"):
        gp.loads(payload, trusted=[fractions.Fraction])
    load = "print(graphpickle.loads(bytes.fromhex(sys.argv[1])))"
    assert run_python(f"{start}; {register}; {load}", payload.hex()) == "1/3\n"


def test_a_registered_type_outlives_an_encoder_that_a_later_release_adds(monkeypatch):
    class Later(Handle):
        pass

    registration = Later, lambda handle: handle.number, Later
    gp.register_type(*registration)
    payload = gp.dumps(Later(3))
    monkeypatch.setitem(CODECS.exact, Later, lambda encoder, value: "the new encoder's")
    gp.register_type(*registration)
    assert gp.loads(payload).number == 3
    assert gp.dumps(Later(3)) == payload


def test_a_subclass_of_a_registered_type_is_not_saved_as_its_base():
    class Special(Registered):
        pass

    assert gp.debug_dumps([Special(1)]) == "root[0]"


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [((Handle(1), str, str), "class"), ((Handle, None, str), "save"), ((int, str, str), "already saves")],
)
def test_bad_registrations(arguments, problem):
    with pytest.raises(gp.UsageError, match=problem):
        gp.register_type(*arguments)


def test_failures_of_save_and_restore_are_blamed_on_them():
    class Fragile:
        pass

    gp.register_type(Fragile, lambda value: value, str)
    with pytest.raises(gp.UnsupportedValueError, match="contains itself"):
        gp.dumps(Fragile())
    gp.register_type(Fragile, lambda value: 1 / 0, str)
    with pytest.raises(ZeroDivisionError):
        gp.dumps(Fragile())
    gp.register_type(Fragile, lambda value: 0, lambda number: 1 / number)
    with pytest.raises(ZeroDivisionError):
        gp.loads(gp.dumps(Fragile()))


def reduce_handles(self, obj):
    return (Handle, (obj.number,), {"note": "kept"}) if type(obj) is Handle else NotImplemented


class Subclass(gp.GraphPickler):
    def __init__(self, file, options=None):
        super().__init__(file, options)
        self.asked = []

    def reducer_override(self, obj):
        self.asked.append(obj)
        return reduce_handles(self, obj) if type(obj) is Handle else super().reducer_override(obj)


def by_a_patch(obj):
    with mock.patch.object(gp.GraphPickler, "reducer_override", reduce_handles):
        return gp.GraphPickler.dumps(obj)


def by_an_instance(obj):
    Subclass(file := io.BytesIO()).dump(obj)
    return file.getvalue()


def by_the_class(obj):
    Subclass.dump(obj, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("save", [Subclass.dumps, by_a_patch, by_an_instance, by_the_class])
def test_reducer_override_is_honoured_and_its_function_needs_trust(save):
    gm = holding(handle=Handle(3))
    assert gp.GraphPickler.debug_dumps(gm, verbose=False) == "root.handle"
    payload = save(gm)
    assert gp.untrusted_names(payload) == [f"{__name__}.Handle"]
    loaded = gp.loads(payload, trusted=[Handle]).handle
    assert (loaded.number, loaded.note) == (3, "kept")


@pytest.mark.parametrize("in_metadata", [False, True])
def test_even_a_listed_function_is_not_called_during_a_load_without_trust(in_metadata):
    class Reducing(gp.GraphPickler):
        def reducer_override(self, obj):
            return torch.set_grad_enabled, (False,)

    gm = holding()
    (gm.meta if in_metadata else vars(gm))["handle"] = Handle(1)
    with pytest.warns(gp.MetadataWarning) if in_metadata else pytest.raises(gp.UntrustedError, match="set_grad"):
        assert "handle" not in gp.loads(Reducing.dumps(gm)).meta
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("result", [(lambda: 0, ()), "name", (Handle,), (Handle, [1])])
def test_what_cannot_be_saved_by_name_is_refused(result):
    with mock.patch.object(
        gp.GraphPickler, "reducer_override", lambda self, obj: result if type(obj) is Handle else NotImplemented
    ):
        assert gp.GraphPickler.debug_dumps([Handle(1)], verbose=False).startswith("root[0]")


def test_reducer_override_takes_nameless_functions_and_leaves_the_rest_alone():
    class Reducing(gp.GraphPickler):
        def reducer_override(self, obj):
            return Handle, (0,)

    known = [holding(), torch.ones(1), {"a": (1, 2.0)}, torch.relu, torch.float32]
    assert Reducing.dumps(known) == gp.dumps(known)
    assert gp.loads(Reducing.dumps(lambda: 0), trusted=[Handle]).number == 0


def test_debug_dumps_honours_max_depth_and_verbose(capsys):
    nested = {"a.b": [1, holding(handle=[Handle(1)])]}
    assert gp.debug_dumps(nested) == gp.GraphPickler.debug_dumps(nested, verbose=False) == "root['a.b'][1].handle[0]"
    assert gp.GraphPickler.debug_dumps(nested, max_depth=1, verbose=False) == "root['a.b'][1] (depth_limit)"
    assert gp.GraphPickler.debug_dumps([[[1]]], max_depth=0, verbose=False) is None
    assert capsys.readouterr().out == ""
    gp.GraphPickler.debug_dumps(nested, max_iter_items=5, verbose=True)
    assert "root['a.b'][1].handle[0]" in (printed := capsys.readouterr().out) and "register_type" in printed


def torch_round_trip(obj, options=None):
    payload = _graph_pickler.GraphPickler.dumps(obj, options)
    return payload, _graph_pickler.GraphPickler.loads(payload, new_mode())


def test_replacing_reaches_earlier_imports_nests_and_is_undone():
    before, imported_earlier = dict(vars(_graph_pickler.GraphPickler)), _graph_pickler.GraphPickler
    tag = torch.compiler.config.cache_key_tag
    outer = gp.replace_torch_pickler()
    try:
        with pytest.raises(KeyError), gp.replace_torch_pickler(trusted=[Handle]):
            assert torch_round_trip(Handle(2))[1].number == 2
            raise KeyError
        assert imported_earlier.dumps(1).startswith(MAGIC)
        assert torch.compiler.config.cache_key_tag != tag
        with pytest.raises(gp.UntrustedError):
            torch_round_trip(Handle(2))
    finally:
        outer.undo()
    outer.undo()
    assert dict(vars(_graph_pickler.GraphPickler)) == before and torch.compiler.config.cache_key_tag == tag
    assert pickle.loads(imported_earlier.dumps(1)) == 1


def test_replacements_may_be_undone_in_any_order():
    first, second = gp.replace_torch_pickler(), gp.replace_torch_pickler()
    first.undo()
    assert _graph_pickler.GraphPickler.dumps(1).startswith(MAGIC)
    second.undo()
    assert not _graph_pickler.GraphPickler.dumps(1).startswith(MAGIC)


def test_torchs_options_and_instances_keep_their_meaning():
    gm = make_fx(lambda x: torch.ops.prims.sin(x) + torch.tensor([1.0]), tracing_mode="symbolic")(torch.ones(3))
    with gp.replace_torch_pickler():
        with pytest.raises(BypassFxGraphCache):
            _graph_pickler.GraphPickler.dumps(gm)
        _graph_pickler.GraphPickler(file := io.BytesIO(), _graph_pickler.Options(ops_filter=None)).dump(gm)
        assert file.getvalue().startswith(MAGIC)
        with new_mode() as mode:
            first, second = (_graph_pickler.GraphPickler.loads(file.getvalue(), mode) for _ in range(2))
    assert torch.equal(first(torch.ones(3)), gm(torch.ones(3)))
    assert first.print_readable(False) == second.print_readable(False)


def test_a_patch_of_torchs_hook_is_honoured():
    patch = mock.patch.object(_graph_pickler.GraphPickler, "reducer_override", reduce_handles)
    with gp.replace_torch_pickler(trusted=[Handle]), patch:
        assert torch_round_trip(Handle(1))[1].note == "kept"


class Alarm:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_one_of_torchs_payloads_is_refused_by_name():
    old = _graph_pickler.GraphPickler.dumps([holding(), Alarm()])
    with gp.replace_torch_pickler(native=True), pytest.raises(gp.ForeignPayloadError, match="torch's own GraphPickler"):
        _graph_pickler.GraphPickler.loads(old, new_mode())


def test_bad_arguments_change_nothing():
    for arguments in ({"trusted": "*"}, {"native": "yes"}):
        with pytest.raises(gp.UsageError):
            gp.replace_torch_pickler(**arguments)
    assert not _graph_pickler.GraphPickler.dumps(1).startswith(MAGIC)


def test_a_registered_name_is_never_imported():
    payload = with_text_replaced(gp.dumps(Registered(1)), f"{__name__}.Registered", "this.Registered")
    with pytest.raises(gp.UntrustedError, match=r"this\.Registered"):
        gp.loads(payload)


def sine(x):
    return x.sin() + torch.tensor([1.0, 2.0])


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_aot_compile(backend, tmp_path):
    if backend == "aot_eager" and not hasattr(torch._dynamo.backends.debugging, "AOTEagerOutputCode"):
        pytest.skip("this torch cannot save what aot_eager compiles")
    torch._dynamo.reset()
    x, path = torch.ones(2), tmp_path / "compiled"
    with torch._dynamo.config.patch(enable_aot_compile=True), gp.replace_torch_pickler():
        torch.compile(sine, backend=backend, fullgraph=True).aot_compile(((x,), {})).save_compiled_function(path)
        assert MAGIC in path.read_bytes()
        with path.open("rb") as file:
            assert torch.equal(torch.compiler.load_compiled_function(file)(x), sine(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    ["serialize", *(pytest.param(mode, marks=pytest.mark.sweep) for mode in ("subprocess", "async+subprocess"))],
)
def test_inductors_out_of_process_modes(mode):
    code = """
        import time, torch, graphpickle
        from torch._inductor.compile_fx import FxCompile
        from torch._inductor.compile_fx_async import _AsyncFxCompile as Async

        graphpickle.replace_torch_pickler()
        torch._inductor.config.fallback_by_default = True
        compiled, deadline = torch.compile(lambda x: x.relu() + x), time.monotonic() + 120
        compiled(torch.ones(2))
        while Async._stat_bg_started and not Async._stat_compiled_runs and time.monotonic() < deadline:
            time.sleep(0.2)  # It runs eagerly until the worker has finished.
            compiled(torch.ones(2))
        print(compiled(torch.ones(2)).tolist())
        remote = [s.codegen_and_compile for c, s in FxCompile._compile_stats.items() if "InProcess" not in c.__name__]
        print(any([*remote, Async._stat_compiled_runs]))
    """
    settings = {"TORCHINDUCTOR_FX_COMPILE_MODE": mode, "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"}
    assert run_python(code, env=settings) == "[2.0, 2.0]\nTrue\n"


def test_a_class_that_copyreg_knows_is_saved_under_the_replacement():
    pattern = re.compile("layers.*", re.IGNORECASE)
    with gp.replace_torch_pickler(trusted=["re"]):
        assert torch_round_trip(pattern)[1] == pattern


def test_torchs_caches_keep_the_picklers_apart_in_every_thread_and_under_any_tag():
    gm = torch.fx.symbolic_trace(torch.nn.ReLU())

    def key():
        return compiled_fx_graph_hash(gm, [], {}, [])[0]

    def keys():
        with ThreadPoolExecutor(1) as pool:
            in_a_thread = pool.submit(key).result()
        with torch.compiler.config.patch(cache_key_tag="mine"):
            return in_a_thread, key()

    def check():
        before = keys()
        with gp.replace_torch_pickler():
            assert not set(keys()) & set(before)
            assert keys()[0] == key()
        assert keys() == before

    with ThreadPoolExecutor(1) as pool:  # torchao's tests leave Inductor settings of their own in this thread
        pool.submit(check).result()


@pytest.mark.parametrize("value", [np.array(["cat", "dog"]), np.str_("cat"), np.datetime64("2020-01-01")])
def test_numpy_values_that_are_no_numbers_go_to_the_hook(value):
    with gp.replace_torch_pickler(trusted=["numpy"]):
        loaded = torch_round_trip(value)[1]
    assert type(loaded) is type(value) and loaded.dtype == value.dtype and np.array_equal(loaded, value)
