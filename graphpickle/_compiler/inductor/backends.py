"""Running a torch.compile backend so that its result can be stored. What only a miss needs is imported only then."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
import torch.compiler.config
from torch._dynamo import eval_frame
from torch._dynamo.exc import RestartAnalysis, SkipFrame

from graphpickle._compiler import Bypass, support
from graphpickle._compiler.dynamo.patch import patched
from graphpickle._compiler.inductor import graph_text
from graphpickle._compiler.inductor.forms import Compiled
from graphpickle._compiler.introspect import registries, state, values

# With these, AOTAutograd makes a self-contained entry for its own cache, whose backward is already compiled.
_STORABLE_RESULT = {
    "bypass_autograd_cache_key": True,
    "bundled_autograd_cache": True,
    "force_non_lazy_backward_lowering": True,
    "enable_autograd_cache": True,
    "enable_remote_autograd_cache": False,
}
_STORABLE_EAGER_RESULT = {"force_autograd_cache": True, "unlift_effect_tokens": True}
_ONE_RANK = "compile_on_one_rank"  # A setting from torch 2.14: kernels run on the current device, whichever it is.


class Backend:
    """`compiler` is the wrapper that torch.compile makes of its arguments."""

    def __init__(self, compiler: Any) -> None:
        self.compiler = compiler
        self.is_inductor = isinstance(compiler, torch._TorchCompileInductorWrapper)
        self.inductor_settings: dict[str, Any] = compiler.config if self.is_inductor else {}
        function = getattr(compiler, "compiler_fn", None)
        is_torchs = self.is_inductor or str(getattr(function, "__module__", "")).startswith("torch._dynamo.backends.")
        self.name: str | None = compiler.compiler_name if is_torchs and not hasattr(function, "kwargs") else None
        """None unless it is one of torch's own backends."""
        self._choice = self.name or function

    @classmethod
    def for_compile(cls, options: Mapping[str, Any]) -> "Backend":
        """From the arguments of torch.compile."""
        backend = options.get("backend") or getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
        settings = (options.get("mode"), options.get("options") and dict(options["options"]), options.get("dynamic"))
        if backend == "inductor":
            return cls(torch._TorchCompileInductorWrapper(*settings))
        return cls(torch._TorchCompileWrapper(backend, *settings))

    @classmethod
    def for_optimize(cls, backend: Any, dynamic: bool | None) -> "Backend":
        """From the arguments of `torch._dynamo.optimize`, which torch.compile or the program itself has called."""
        wrappers = (torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper)
        if hasattr(backend, "backend_ctx_ctor"):
            raise Bypass("its backend has a backend_ctx_ctor")
        if not isinstance(backend, wrappers):
            return cls.for_compile({"backend": backend, "dynamic": dynamic})
        if type(backend) not in wrappers:
            raise Bypass("it is compiled with the option use_aoti")
        return cls(backend)

    def arguments(self) -> dict[str, object]:
        given = self.inductor_settings if self.is_inductor else self.compiler.kwargs
        options = {f"argument options[{name!r}]": value for name, value in given.items()}
        return {"argument backend": self._choice, "argument dynamic": self.compiler.dynamic, **options}

    def setting(self, name: str) -> Any:
        """One of Inductor's, as this backend will see it."""
        return self.inductor_settings.get(name, getattr(torch._inductor.config, name))

    def inductor_config(self) -> dict[str, Any]:
        """What torch's wrapper would report, without importing the whole compiler as it does."""
        with torch._inductor.config.patch(self.inductor_settings):
            return torch._inductor.config.get_config_copy()

    def prepare(self) -> None:
        """Call this before a key is made. Raises Bypass if nothing that this backend makes now could be stored."""
        if self.setting("freezing") and not torch.is_grad_enabled():
            raise Bypass("freezing builds the weights into the compiled code")
        if self.inductor_settings.get("enable_shape_handling"):  # torch_npu looks for Dynamo's own converter.
            raise Bypass("it is compiled with the option enable_shape_handling")
        if self.is_inductor and state.has_plugin_backend():
            _set_up_plugin(self.compiler, type(self.compiler).__call__)

    def require_storable(self, graph: torch.fx.GraphModule) -> None:
        values.refuse_live_objects(graph)
        graph_text.refuse_side_tables(graph, except_triton=self.is_inductor)

    def can_follow_device(self, graph: torch.fx.GraphModule) -> bool:
        """Whether the graph can be compiled once for whichever GPU is current."""
        is_supported = self.is_inductor and _ONE_RANK in torch.compiler.config._config  # type: ignore[attr-defined]
        return is_supported and not self.setting("cpp_wrapper") and graph_text.is_on_current_gpu(graph)

    def compile_plainly(self, graph: torch.fx.GraphModule, inputs: list[Any], bucket_bytes: int | None) -> Compiled:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(Exception):  # This is the fallback, so the bookkeeping must not stop it.
                stack.enter_context(registries.compiling() if self.is_inductor else contextlib.nullcontext())
            return _split_for_ddp(self.compiler, bucket_bytes)(graph, inputs)

    @contextlib.contextmanager
    def for_storage(self, follows_device: bool) -> Iterator[None]:
        """Call `compile_storably` within this."""
        # Inductor needs no forcing, and a backend whose result torch cannot save fails when forced.
        forced = _STORABLE_EAGER_RESULT if self.name == "aot_eager" else {}
        with (
            registries.compiling() if self.is_inductor else contextlib.nullcontext(),
            torch._functorch.config.patch({**_STORABLE_RESULT, **forced}),
            torch.compiler.config.patch({_ONE_RANK: True} if follows_device else {}),  # type: ignore[attr-defined]
            _without_autograd_cache(still_saves=self.name is None),
        ):
            yield

    def compile_storably(self, graph: torch.fx.GraphModule, inputs: list[Any], bucket_bytes: int | None) -> Compiled:
        compile_graph = self.compiler
        if self.name == "aot_eager":
            from graphpickle._compiler.inductor.bundles import compile_eagerly

            compilers = dict.fromkeys(("fw_compiler", "bw_compiler"), compile_eagerly)
            compile_graph = functools.partial(self.compiler.compiler_fn, **compilers, **self.compiler.kwargs)
        return _split_for_ddp(compile_graph, bucket_bytes)(graph, inputs)

    def may_retry(self, error: Exception) -> bool:
        """Whether to compile plainly after `compile_storably` has failed. The user's own backend must run only once."""
        return self.name is not None and not isinstance(error, RestartAnalysis | SkipFrame)


class BackendStandIn:
    """What Dynamo asks of a backend besides calling it."""

    # Dynamo copies a backend's `__dict__` into a wrapper of its own, which pickles with a compiled module.
    __slots__ = ("__dict__", "__name__", "__weakref__", "_compiler", "compiler_name", "reset")

    def __init__(self, backend: Backend) -> None:
        self.compiler_name = self.__name__ = backend.compiler.compiler_name
        self.reset, self._compiler = backend.compiler.reset, backend.compiler
        if backend.name == "eager":  # Dynamo traces within a function transform only for a backend with this.
            self.compiler_fn = backend.compiler.compiler_fn

    @contextlib.contextmanager
    def resolving(self) -> Iterator[None]:
        """Call `torch._dynamo.optimize` within this. It then spares a hit the import of torch's minifier."""
        resolve = eval_frame.get_compiler_fn

        def without_minifier(backend: Any) -> Any:
            return self if backend is self and torch._dynamo.config.repro_after is None else resolve(backend)

        if initialize := getattr(self._compiler, "_dynamo_backend_init", None):  # A backend's hook, after torch 2.14.
            initialize()
        with patched(eval_frame, "get_compiler_fn", without_minifier):
            yield

    def without_the_cache(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Compiled:
        compiled = self._compiler(graph, inputs)
        if support.is_at_least("2.13") or not getattr(compiled, "serialize", None):
            return compiled
        from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable

        # Older `aot_compile` does this itself only for backends whose class it knows.
        return BundledAOTAutogradSerializableCallable(compiled)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._compiler,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "BackendStandIn":
        return self


def _split_for_ddp(compile_graph: Callable[..., Compiled], bucket_bytes: int | None) -> Callable[..., Compiled]:
    """DistributedDataParallel needs a graph for each bucket, to reduce one's gradients while the next is computed."""
    if bucket_bytes is None:
        return compile_graph
    from torch._dynamo.backends.distributed import DDPOptimizer

    return DDPOptimizer(bucket_bytes, compile_graph).compile_fn


@contextlib.contextmanager
def _without_autograd_cache(still_saves: bool) -> Iterator[None]:
    """AOTAutograd makes a storable result only with its own cache on. But a hit there can be stale, since its key
    overlooks a custom operator's backward, and a save would only fill its folder with copies of our entries.

    A backend of the user's may read what is saved, so it `still_saves`.
    """
    from torch._functorch._aot_autograd import graph_compile
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    from graphpickle._compiler.inductor import bundles

    save, serialize = AOTAutogradCache.save, graph_compile.serialize_graph_module

    def on_save(key: str, entry: Any, remote: bool) -> None:
        bundles.adopt(entry)
        if still_saves:
            save(key, entry, remote)

    def serialize_if_possible(backward: torch.fx.GraphModule) -> object:
        """Only compiled autograd uses this copy of the backward."""
        with contextlib.suppress(Exception):
            graph_text.refuse_side_tables(backward, except_triton=False)
            return serialize(backward)
        return None

    with (
        patched(AOTAutogradCache, "_lookup", staticmethod(lambda *args, **kwargs: None)),
        patched(AOTAutogradCache, "save", staticmethod(on_save)),
        patched(graph_compile, "serialize_graph_module", serialize_if_possible),
    ):
        yield


_plugins_set_up: set[object] = set()


def _set_up_plugin(compiler: Any, wrapper: object) -> None:
    """A plug-in such as torch_npu patches Inductor inside the backend's first call, which a hit would never make.

    So every process makes one, on a graph that only returns its input.
    """
    if wrapper not in _plugins_set_up:
        graph = torch.fx.Graph()
        graph.output((graph.placeholder("x"),))
        with registries.compiling(), torch._guards.tracing(None), torch.no_grad():
            compiler(torch.fx.GraphModule(torch.nn.Module(), graph), [torch.empty(1, device="cpu")])
        _plugins_set_up.add(wrapper)
