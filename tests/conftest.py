"""The switches of the test suite, and what keeps its tests apart."""

import gc
import logging
import re

import pytest
import torch
import torch._inductor.config
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support.devices import has_device  # noqa: E402

MISSING = re.compile(r"could not import|is not on PATH|is not installed")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# pytest gives a logger that does not propagate a handler, which torch takes as a request to print every graph.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def without_hooks_of_failed_exports():
    """When an export fails, torch 2.11 leaves a global hook behind that breaks later strict exports."""
    yield
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    for key in [key for key, hook in hooks.items() if hook.__name__ == "_map_assigned_buffer_to_proxy"]:
        del hooks[key]


@pytest.fixture
def quantization():
    """torchao's module. Quantizing changes the settings of the whole process."""
    module = pytest.importorskip("torchao.quantization")
    settings, precision = torch._inductor.config.get_config_copy(), torch.get_float32_matmul_precision()
    yield module
    now = torch._inductor.config.get_config_copy()
    torch._inductor.config.load_config({name: value for name, value in settings.items() if now[name] != value})
    torch.set_float32_matmul_precision(precision)


def device_name(text):
    return text.strip().lower()


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        type=device_name,
        choices=["cpu", "cuda", "npu", "extras"],
        help="fail if this device, or with `extras` an optional package or server, is absent",
    )
    parser.addoption("--full", action="store_true", help="also run the tests marked slow")
    parser.addoption("--sweep", action="store_true", help="also run the long sweeps, and the tests marked slow")


def pytest_configure(config):
    for kind in config.getoption("--require"):
        if kind != "extras" and not has_device(kind):
            raise pytest.UsageError(f"--require {kind}: this machine has no {kind.upper()} device")


def fail_for_missing_extra(report, config):
    is_required = "extras" in config.getoption("--require")
    if is_required and report.skipped and isinstance(report.longrepr, tuple) and MISSING.search(report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"--require extras: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_for_missing_extra((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_for_missing_extra((yield), collector.config)


def pytest_collection_finish():
    """Collecting has imported millions of objects, which each full pass of the garbage collector would visit."""
    gc.freeze()


def runs_slow_tests(config):
    """Whoever names tests, by path or by marker, gets all of them."""
    is_chosen = config.args_source == pytest.Config.ArgsSource.ARGS or config.getoption("markexpr")
    return is_chosen or config.getoption("--full") or config.getoption("--sweep")


def pytest_collection_modifyitems(config, items):
    if not runs_slow_tests(config):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    absent = [kind for kind in ("cuda", "npu") if not has_device(kind)]
    for item in items:
        for kind in absent:
            if item.get_closest_marker(kind):
                item.add_marker(pytest.mark.skip(reason=f"no {kind.upper()} device on this machine"))
        if item.get_closest_marker("sweep") and not config.getoption("--sweep"):
            item.add_marker(pytest.mark.skip(reason="long sweep; pass --sweep"))
