"""Read what numpy.save, numpy.savez and torch.save wrote, without running any of it."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from longattn.patterns._indices import as_tensor

_REMEDY = "Save plain arrays with numpy.save or numpy.savez, or tensors with torch.save."


def read_entries(path: Path) -> dict[str, Any]:
    """Return a file's tensors, patterns and plain values by name. A lone one is called ""."""
    try:
        with path.open("rb") as file:
            magic = file.read(6)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    # The suffix is not trusted: torch.save and numpy.save take any name.
    if magic == b"\x93NUMPY" or (magic.startswith(b"PK") and _holds_only_npy(path)):
        return _read_numpy(path)
    if magic.startswith((b"PK", b"\x80")):
        return dict(_flatten("", _read_torch(path)))
    raise ValueError(f"{path} is not a .npy, .npz or .pt file: it starts with {magic!r}. {_REMEDY}")


def _holds_only_npy(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        raise ValueError(f"{path} is cut short or damaged. Save or copy it again.") from None


def _read_numpy(path: Path) -> dict[str, Any]:
    try:
        import numpy
    except ImportError:
        raise ValueError(
            f"Reading {path} needs NumPy. Run `pip install numpy`, or use a .pt file."
        ) from None
    try:
        with path.open("rb") as file:
            loaded = numpy.load(file, allow_pickle=False)
            arrays = dict(loaded) if isinstance(loaded, Mapping) else {"": loaded}
    except Exception as error:  # NumPy, zipfile and zlib each have their own.
        if "allow_pickle" in str(error):
            raise ValueError(
                f"{path} holds Python objects, which are never unpickled. {_REMEDY} "
                "Pad rows of unequal length with -1."
            ) from None
        raise ValueError(f"{path} is damaged: {error}. Save or copy it again.") from None
    return {name: _from_numpy(name or path.name, array) for name, array in arrays.items()}


def _from_numpy(name: str, array: Any) -> Any:
    if array.dtype.kind in "SU":
        return array.astype(str).tolist()
    return array.item() if array.ndim == 0 else as_tensor(name, array)


def _read_torch(path: Path) -> Any:
    try:
        with warnings.catch_warnings(), torch.sparse.check_sparse_tensor_invariants():
            warnings.simplefilter("ignore")
            with path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(
            f"{path} holds Python objects{f' ({found[1]})' if found else ''}, which are never "
            f"unpickled. {_REMEDY}"
        ) from None
    except Exception as error:  # A damaged file can fail anywhere in the reader.
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise ValueError(f"Cannot load {path}: {reason.rstrip('.')}. {_REMEDY}") from None


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Name the members of nested containers as a state dict does: "encoder.0.index"."""
    is_list = isinstance(value, list | tuple)
    if is_list and any(isinstance(item, torch.Tensor | Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _flatten(f"{name}.{key}" if name else str(key), member)
    elif is_list and value and isinstance(value[0], list | tuple):
        yield name, as_tensor(name or "the list", value)
    else:
        yield name, value.detach() if isinstance(value, torch.Tensor) else value
