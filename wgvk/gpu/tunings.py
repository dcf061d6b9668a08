"""The schedules that `wgvk tune` has found for an adapter, kept in the user's cache folder."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

import wgpu

from wgvk.files import cache_folder

Tunings = dict[str, tuple[int, ...]]


def tunings_path(adapter: wgpu.GPUAdapter) -> Path:
    """One file for each adapter and version of its driver."""
    identity = json.dumps(dict(adapter.info), sort_keys=True).encode()
    return Path(cache_folder(), f"tunings-{hashlib.sha256(identity).hexdigest()[:16]}.json")


def read_tunings(adapter: wgpu.GPUAdapter) -> Tunings:
    path = tunings_path(adapter)
    try:
        return {key: tuple(numbers) for key, numbers in json.loads(path.read_bytes()).items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        logging.getLogger("wgvk").warning("ignoring the tunings in %s: %r", path, error)
        return {}


def write_tunings(adapter: wgpu.GPUAdapter, tunings: Mapping[str, tuple[int, ...]]) -> None:
    """Adds to those that are there."""
    path = tunings_path(adapter)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{os.getpid()}")
    temporary.write_text(json.dumps({**read_tunings(adapter), **tunings}))
    temporary.replace(path)
