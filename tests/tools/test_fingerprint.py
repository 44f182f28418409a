"""A fingerprint follows behaviour, and nothing else."""

import operator

import torch
from torch import fx, nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import graphpickle as gp
from tests.inputs.hard_graphs import CASES, Holder, shift_input
from tests.support.round_trips import TRUSTED, holding


def layered(*layers):
    return fx.symbolic_trace(nn.Sequential(*layers))


def exported(size, dim):
    return torch.export.export(nn.ReLU(), (torch.ones(size),), dynamic_shapes=({0: dim},)).graph_module


def test_names_and_debug_metadata_do_not_count():
    first, second = fx.symbolic_trace(lambda x, y: x.sin() - y), fx.symbolic_trace(lambda a, b: a.sin() - b)
    for index, node in enumerate(second.graph.nodes):
        node.name, node.meta["stack_trace"] = f"n{index}", "elsewhere"
    second.meta["note"] = 1
    assert gp.fingerprint(first) == gp.fingerprint(second)
    assert gp.fingerprint(exported(5, Dim("a", max=9))) == gp.fingerprint(exported(7, Dim("b", max=9)))


def test_the_order_of_registration_does_not_count():
    members = {
        "a": nn.Parameter(torch.ones(1)),
        "b": nn.Parameter(torch.zeros(2)),
        "c": nn.ReLU(),
        "d": nn.Linear(1, 1),
    }
    forwards, backwards = holding(**members), holding(**dict(reversed(members.items())))
    assert list(forwards.state_dict()) != list(backwards.state_dict())
    assert gp.fingerprint(forwards, weights=True) == gp.fingerprint(backwards, weights=True)


def test_nor_does_it_count_in_an_exported_program():
    def program(order, rows):
        model = Holder(lambda m, x: x * m.a + m.b, **{name: nn.Parameter(torch.ones(2)) for name in order})
        return torch.export.export(model, (torch.ones(rows, 2),), dynamic_shapes=({0: Dim("rows")},))

    first, second = program("ab", 3), program("ba", 5)
    assert gp.fingerprint(first) == gp.fingerprint(second)
    assert gp.fingerprint(first.module()) == gp.fingerprint(second.module())


def test_weights_count_only_on_request():
    for build in (
        lambda: layered(nn.Linear(2, 2)),
        lambda: holding(rnn=nn.GRU(2, 2)),
        lambda: (holding(), torch.randn(2)),
    ):
        first, second = build(), build()
        assert gp.fingerprint(first) == gp.fingerprint(second) == gp.fingerprint(gp.loads(gp.dumps(first), fake=True))
        assert gp.fingerprint(first, weights=True) != gp.fingerprint(second, weights=True)


def test_whatever_changes_behaviour_counts():
    tied, hooked, transient = layered(nn.Linear(2, 2), nn.Linear(2, 2)), layered(nn.ReLU()), [holding(), holding()]
    tied.get_submodule("1").weight = tied.get_submodule("0").weight
    hooked.register_forward_pre_hook(shift_input)
    for value, gm in enumerate(transient):
        gm.register_buffer("table", torch.tensor(value), persistent=False)
    graphs = [
        *(fx.symbolic_trace(Holder(lambda m, x, c=c: x + c)) for c in (1, 1.0, True, 0.0, -0.0, 2)),
        *(fx.symbolic_trace(Holder(lambda m, x, c=c: x + torch.tensor([c]))) for c in (1.0, 2.0)),
        *map(fx.symbolic_trace, (lambda x, y: x - y, lambda x, y: y - x, lambda x, y: x - x, lambda x, y=1: x - y)),
        *(layered(nn.Dropout(p).train(mode)) for p in (0.1, 0.2) for mode in (True, False)),
        *(layered(nn.Linear(2, n, dtype=dtype)) for n in (2, 3) for dtype in (torch.float, torch.half)),
        *(holding(chain=nn.Sequential(*order)) for order in ((nn.ReLU(), nn.Tanh()), (nn.Tanh(), nn.ReLU()))),
        *(
            make_fx(operator.neg, tracing_mode="fake")(x)
            for x in (torch.ones(2, 3), torch.ones(3, 2).T, torch.ones(2, 4))
        ),
        *(exported(5, dim) for dim in (Dim("n", max=9), Dim("n", max=8), Dim.STATIC)),
        *(layered(nn.Linear(2, 2), nn.Linear(2, 2)), tied, layered(nn.ReLU()), hooked, *transient),
    ]
    assert len(set(map(gp.fingerprint, graphs))) == len(graphs)


def test_a_reloaded_graph_keeps_its_fingerprint():
    graphs = [build()[0] for build in CASES.values()]
    prints = [gp.fingerprint(gm, weights=True) for gm in graphs]
    assert [gp.fingerprint(gp.loads(gp.dumps(gm), trusted=TRUSTED), weights=True) for gm in graphs] == prints
    assert len(set(prints)) == len(prints)
