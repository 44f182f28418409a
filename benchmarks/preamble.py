"""Imported before torch, for its effects on the process that measures."""

import logging
import sys
import warnings

sys.modules["dill"] = None  # type: ignore[assignment]  # with it, torch's GraphPickler is far slower
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
