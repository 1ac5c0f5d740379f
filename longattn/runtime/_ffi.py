"""Imports apache-tvm-ffi without letting it compile anything."""

import importlib
import os
import threading
from types import ModuleType

import torch

_NO_ADDON = "TVM_FFI_DISABLE_TORCH_C_DLPACK"
_EXCHANGE_APIS = ("__dlpack_c_exchange_api__", "__c_dlpack_exchange_api__")
_lock = threading.Lock()


def import_ffi() -> ModuleType:
    """Return `tvm_ffi`.

    On a torch with no DLPack exchange API, its import would build an add-on with the user's
    compiler and cache it in their home. It takes tensors without that add-on too, only slower.
    """
    with _lock:
        if _NO_ADDON in os.environ or any(hasattr(torch.Tensor, api) for api in _EXCHANGE_APIS):
            return importlib.import_module("tvm_ffi")
        os.environ[_NO_ADDON] = "1"
        try:
            return importlib.import_module("tvm_ffi")
        finally:
            del os.environ[_NO_ADDON]
