"""Find transformers' architectures with local or sparse attention, and make a tiny one of each."""

import copy
import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from exceptions import CLASSES, DEFAULTS, SETTINGS

VOCABULARY, HIDDEN, HEADS, HEAD, WINDOW = 64, 32, 4, 8, 5

_MODELS = Path(transformers.__file__).parent / "models"
_IN_THE_MODEL = re.compile(
    r"create_(bidirectional_)?sliding_window|create_chunked|mask_from_topk"
    r"|block_sequence_ids|(and|or)_mask_function|attention_window|local_radius|window_partition"
    r"|BlockSparseAttention|GlobalLocalAttention|LocalSelfAttention|NeighborhoodAttention"
    r"|block_per_row|bitwise_xor\(bias"
)
#: The first pattern that matches a setting's name gives its value, if it has a number.
_SIZES = {
    r"\w*vocab_size\w*": VOCABULARY,
    r"(\w+_)?(hidden_size|d_model)|embed_dim|embedding_size|lru_width": HIDDEN,
    r"\w*(intermediate|ffn|mlp_dim|d_ff)\w*|\w*lora_rank|hidden_size_per_layer_input": 16,
    r"\w*(key_value_heads)": 2,
    r"index(er)?_kv_heads": 1,
    r"\w*(attention_heads|num_heads|n_heads|num_key_heads|num_value_heads)": HEADS,
    r"\w*qk_(rope|nope)_head_dim": HEAD,
    r"(index|indexer)_head_dim|global_head_dim": 2 * HEAD,
    r"\w*head_dim|d_kv": HEAD,
    r"\w*experts_per_tok\w*|top_k_experts|moe_topk": 2,
    r"n_group|topk_group|\w*shared_experts|first_k_dense_replace|num_dense_layers": 1,
    r"\w*experts": 4,
    r"index_topk|indexer_budget": 8,
    r"\w*sliding_window(_size)?|attention_chunk_size|local_radius": WINDOW,
    r"local_attention|attention_window(_size)?": 6,
    r"(global_)?block_size|index_block_size|num_global_tokens": 4,
    r"max_window_layers|num_random_blocks": 1,
    r"max_position_embeddings": 256,
    r"(num_)?(hidden_|encoder_|decoder_)?layers": 2,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_\w+": 0,
}


def architectures() -> list[str]:
    """Return the names of their folders. This reads the source, and imports nothing."""
    files = [folder / f"modeling_{folder.name}.py" for folder in sorted(_MODELS.iterdir())]
    return [x.parent.name for x in files if x.exists() and _IN_THE_MODEL.search(x.read_text())]


def build(name: str, **changes: Any) -> Any:
    """Return an eager model with random weights: of a model with several towers, that for text."""
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    kind = getattr(module, CLASSES[name]) if name in CLASSES else _main_class(module, name)
    config: Any = getattr(kind, "config_class", None) or transformers.CONFIG_MAPPING[name]
    config = shrunk(config(**DEFAULTS.get(name, {})), SETTINGS.get(name, {}) | changes)
    torch.manual_seed(0)
    if issubclass(kind, transformers.PreTrainedModel):
        model = kind._from_config(config, attn_implementation="eager").float().eval()
    else:
        config._attn_implementation = "eager"
        model = kind(config).eval()
    with torch.no_grad():  # As initialised, softmaxes are uniform and some gates are shut.
        for parameter in model.parameters():
            is_scale = parameter.dim() == 1 and parameter.all()
            parameter.add_(torch.randn_like(parameter) * (parameter if is_scale else 1), alpha=0.15)
        for layer in model.modules():  # Trained, these norms stand in for the scale.
            if getattr(layer, "scaling", None) == 1 and hasattr(layer, "q_norm"):
                layer.q_norm.weight.mul_(layer.head_dim**-0.5)
    return model


def _main_class(module: Any, name: str) -> Any:
    known = transformers.CONFIG_MAPPING
    config = known[name if name in known else name.replace("_", "-")]()
    kind = type(getattr(config, "text_config", config))
    own = [
        x
        for x in vars(module).values()
        if inspect.isclass(x) and getattr(x, "config_class", None) is kind
        if "PreTrained" not in x.__name__
    ]
    endings = "ForCausalLM", "ForConditionalGeneration", "Model", ""
    for ending in endings[config.is_encoder_decoder :]:
        if found := [x for x in own if x.__name__.endswith(ending)]:
            return found[0]
    return transformers.MODEL_MAPPING[type(config)]


def shrunk(config: Any, changes: dict[str, Any]) -> Any:
    """Keep one layer of each type, and turn windows on. A dictionary changes a sub-config."""
    fields = {field.name: field.default for field in dataclasses.fields(config)}
    settings: dict[str, Any] = {}
    for name, default in fields.items():
        value = vars(config).get(name, default)
        size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = shrunk(value, changes.get(name, {}))
        elif name == "use_sliding_window":
            settings[name] = True
        elif name == "sliding_window" or (size is not None and type(value) is int):
            settings[name] = size
        elif name.endswith(("token_id", "token_index")) and value is not None:
            settings[name] = 1 if name == "pad_token_id" else 2
    kinds = sorted(set(getattr(config, "layer_types", None) or ()), reverse=True)
    if "layer_types" in fields and kinds:
        if kinds == ["full_attention"] and "sliding_window" in fields:
            kinds.insert(0, "sliding_attention")
        settings["layer_types"] = kinds = kinds * 2 if len(kinds) == 1 else kinds
        settings["num_hidden_layers"] = len(kinds)
    if "kv_lora_rank" in fields:
        settings["num_key_value_heads"] = HEADS
    rope = copy.deepcopy(vars(config).get("rope_parameters"))
    if isinstance(rope, dict) and "mrope_section" in rope:
        settings["rope_parameters"] = rope | {"mrope_section": [2, 1, 1]}
    own = {name: x for name, x in changes.items() if name not in config.sub_configs}
    return type(config)(**settings | copy.deepcopy(own))
