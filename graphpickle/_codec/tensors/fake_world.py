"""The fake mode and ShapeEnv that a load's fake tensors and symbols join."""

from collections.abc import Callable
from typing import Any

from graphpickle._codec.decoder import Decoder
from graphpickle._codec.registry import Codecs
from graphpickle._codec.torch_private import fake_modes
from graphpickle._torch.fakes import FAKE_MODE_TYPES
from graphpickle.errors import UsageError

codecs = Codecs()

codecs.encodes_instances(*FAKE_MODE_TYPES)(lambda encoder, _: encoder.intern(("fake_mode",)))
codecs.encodes_instances(fake_modes.SHAPE_ENV)(lambda encoder, _: encoder.intern(("shape_env",)))
codecs.decodes("fake_mode")(lambda decoder: decoder.part(FakeWorld).mode())
codecs.decodes("shape_env")(lambda decoder: decoder.part(FakeWorld).shape_env())


class FakeWorld:
    """Makes the mode and the ShapeEnv only when they are needed, since either costs the import of Dynamo."""

    def __init__(self, decoder: Decoder) -> None:
        self._settings = dict(decoder.tables.settings)
        self._mode = decoder.given_fake_mode
        self.undo_steps: list[Callable[[], object]] = []

    def mode(self) -> Any:
        if self._mode is None:
            self._mode = fake_modes.new_fake_mode(self._settings)
        return self._mode

    def shape_env(self) -> Any:
        mode = self.mode()
        if mode.shape_env is None:  # a bare FakeTensorMode()
            try:
                mode.shape_env = fake_modes.new_shape_env(self._settings)
            except AttributeError:
                name = type(mode).__name__
                raise UsageError(
                    "the payload has symbolic sizes", remedy=f"Pass {name}(shape_env=ShapeEnv())."
                ) from None
            self.undo_steps.append(lambda: setattr(mode, "shape_env", None))
        return mode.shape_env

    def undo(self) -> None:
        """Leave the caller's mode as it was before the load."""
        while self.undo_steps:
            self.undo_steps.pop()()
