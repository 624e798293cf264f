"""Tests run on the CPU unless HAL_DEVICE says otherwise, and leave the user's cache and records alone."""

import os
import tempfile

_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("HAL_DEVICE", "cpu_llvm")
os.environ["HAL_CACHE_DIR"] = _cache.name
os.environ["HAL_TUNING_FILE"] = os.path.join(_cache.name, "tuning.json")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of a GPU's memory
