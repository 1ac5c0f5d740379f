"""Move a model of transformers onto longattn's kernels."""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from longattn.hf._classes import change_class, check_own_forward, derived, subclass_error
from longattn.hf._errors import warn_of_documents

Model = TypeVar("Model", bound=Module)

#: By a model's folder in transformers, our module that changes its classes. Others have `_indexed`.
_FAMILIES = {
    "big_bird": "_bigbird",
    "bigbird_pegasus": "_bigbird",
    "gpt_neo": "_gpt_neo",
    "longt5": "_longt5",
    "pegasus_x": "_pegasus_x",
}
_LONGFORMERS = ("longformer", "led")
#: The settings by which a configuration says that its attention is local or sparse.
_SPARSE_SETTING = re.compile(
    r"(sliding|attention)_windows?|window_size|local_attention|\w*attn_chunk_length|block_per_row"
    r"|attention_chunk_size|context_size|index_topk|indexer_budget|num_query_masked_unit"
)


class _Layer(NamedTuple):
    """An attention layer, and the configuration of the nearest module around it that has one."""

    module: Module
    config: Any
    is_ours: bool


def patch(model: Model) -> Model:
    """Move the attention of every transformers model inside `model` onto longattn, in place.

    Parameters, their names and what `save_pretrained` writes stay as they are, so optimisers and
    checkpoints carry over in both directions. A second call changes nothing.

    Returns:
        `model`.

    Raises:
        TypeError: If no sparse layer would use the kernels. The model is then as it was.
    """
    if not isinstance(model, Module):
        raise TypeError(f"patch takes a torch.nn.Module; got {type(model).__name__}.")
    classes = {x: new for x in model.modules() if (new := _new_class(x)) is not None}
    layers = list(_layers(model, None, classes))
    _check_served(model, layers)
    for module, new_class in classes.items():
        change_class(module, new_class)
    for part in _outermost_models(model):
        # These build their masks from the name, and their own code reads them.
        if not any(_folder(module) in _LONGFORMERS for module in part.modules()):
            _name_configs(part, layers)
    for part in filter(_has_only_own_attention, model.modules()):
        if warn_of_documents not in part._forward_pre_hooks.values():
            part.register_forward_pre_hook(warn_of_documents, with_kwargs=True)
    return model


def _has_only_own_attention(module: Module) -> bool:
    return (
        isinstance(module, PreTrainedModel)
        and _folder(module) in (*_FAMILIES, *_LONGFORMERS)
        and not any(map(_uses_the_interface, map(type, module.modules())))
    )


def _stock_class(module: Module) -> type | None:
    return next((x for x in type(module).__mro__ if x.__module__.startswith("transformers.")), None)


def _folder(module: Module) -> str | None:
    stock = _stock_class(module)
    found = stock and re.match(r"transformers\.models\.(\w+)", stock.__module__)
    return found[1] if found else None


def _new_class(module: Module) -> type | None:
    """Return the class that `module` should have, or None if it needs no change."""
    folder, stock = _folder(module), _stock_class(module)
    if folder is None or stock is None or getattr(module, "_on_longattn", False):
        return None
    if folder in _LONGFORMERS:
        from longattn.hf._longformer import patched_class  # It imports those two models.

        return patched_class(module)
    new_class = derived(stock, _FAMILIES.get(folder, "_indexed"))
    if new_class is not None:
        check_own_forward(module)
        if type(module) is not stock:
            raise subclass_error(type(module))
    return new_class


def _layers(module: Module, config: Any, classes: dict[Module, type]) -> Iterator[_Layer]:
    config = own if (own := _config(module)) is not None else config
    inner = [layer for child in module.children() for layer in _layers(child, config, classes)]
    yield from inner
    kind = classes.get(module, type(module))
    is_attention = bool(re.search("Attention(?!Output)", kind.__name__)) and not inner
    is_patched = hasattr(kind, "_on_longattn") or kind.__module__.startswith("longattn.hf")
    if _uses_the_interface(kind) or (is_attention and is_patched):
        yield _Layer(module, config, True)
    elif is_attention:
        yield _Layer(module, config, False)


def _config(module: Module) -> PreTrainedConfig | None:
    config = vars(module).get("config")
    return config if isinstance(config, PreTrainedConfig) else None


@functools.cache
def _uses_the_interface(kind: type) -> bool:
    classes = [x for x in kind.__mro__ if not x.__module__.startswith("torch.")]
    classes = [x for x in classes if x.__module__ != "transformers.modeling_utils"]
    methods = [x for owner in classes for x in vars(owner).values() if inspect.isfunction(x)]
    codes = [getattr(inspect.unwrap(method), "__code__", None) for method in methods]
    return any(code and "ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)


def _is_sparse(config: Any) -> bool:
    settings = vars(config) if config is not None else {}
    return any(_SPARSE_SETTING.fullmatch(name) and value for name, value in settings.items())


def _check_served(model: Module, layers: list[_Layer]) -> None:
    ours = [layer for layer in layers if layer.is_ours]
    left = [layer for layer in layers if not layer.is_ours]
    # A text model's own attention counts too: its mask may have blocks, as Git's has.
    main = [getattr(x.config, "text_config", x.config) for x in _outermost_models(model)]
    main = [config for config in main if not any(config is layer.config for layer in ours)]
    sparse_left = [x for x in left if _is_sparse(x.config) or any(x.config is c for c in main)]
    if ours and (not sparse_left or any(_is_sparse(layer.config) for layer in ours)):
        return
    names = sorted({type(layer.module).__name__ for layer in sparse_left or left})
    reason = (
        f"it has attention code of its own, which patch does not replace ({', '.join(names)})"
        if names
        else "it has no attention layer of transformers"
    )
    raise TypeError(
        f"No sparse layer of {type(model).__name__} would use longattn's kernels: {reason}. "
        "The model is unchanged, and runs as before."
    )


def _outermost_models(module: Module) -> Iterator[Module]:
    if _config(module) is not None:
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def _name_configs(model: Module, layers: list[_Layer]) -> None:
    """Do what loading under our name does, but not to a tower that has only its own attention."""
    ours, others = ({id(x.config) for x in layers if x.is_ours is flag} for flag in (True, False))
    configs = [config for module in model.modules() if (config := _config(module)) is not None]
    while configs:
        config = configs.pop()
        inner = (getattr(config, name, None) for name in config.sub_configs)
        configs += [x for x in inner if isinstance(x, PreTrainedConfig)]
        if id(config) in ours or id(config) not in others:
            config._attn_implementation_internal = "longattn"
