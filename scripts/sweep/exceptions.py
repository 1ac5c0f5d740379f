"""What the general rules of `tiny` and `compare` cannot know about an architecture."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import randn

#: The model or tower that has the sparse layers.
CLASSES = {
    "big_bird": "BigBirdForMaskedLM",
    "clap": "ClapAudioModel",
    "pi0": "PI0Model",
    "pi05": "PI05Model",
    "deepseek_ocr2": "DeepseekOcr2VisionEncoder",
    "diffusion_gemma": "DiffusionGemmaModel",
    "dinat": "DinatEncoder",  # The model around it asks for natten.
    "edgetam_video": "EdgeTamVideoPerceiverResampler",
    "esmfold2": "EsmFold2InputEmbedder",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "gemma4_assistant": "Gemma4AssistantForCausalLM",
    "gemma4_unified_assistant": "Gemma4UnifiedAssistantForCausalLM",
    "blt": "BltModel",
    "liquid_codec": "LiquidCodecDecoderModel",
    "pp_formulanet": "PPFormulaNetVisionModel",
    "got_ocr2": "GotOcr2VisionEncoder",
    "inkling": "InklingForCausalLM",
    "mimi": "MimiEncoderModel",
    "molmo2": "Molmo2ForConditionalGeneration",
    "molmo3": "Molmo3ForConditionalGeneration",
    "moonshine_streaming": "MoonshineStreamingEncoder",
    "nemotron_asr_streaming": "NemotronAsrStreamingEncoder",
    "paligemma": "PaliGemmaForConditionalGeneration",
    "pocket_tts_audio_tokenizer": "PocketTTSAudioTokenizerEncoderModel",
    "qwen2_5_omni": "Qwen2_5OmniThinkerTextModel",
    "qwen3_omni_moe": "Qwen3OmniMoeCode2WavTransformerModel",
    "rf_detr": "RfDetrDinov2Backbone",
    "sam2": "Sam2HieraDetModel",
    "sam3": "Sam3ViTModel",
    "weathernext2": "WeatherNext2MeshEncoder",
}

_THREE_AXES = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
}
_BOTH = ["sliding_attention", "full_attention"]
_SWIN = {"depths": [2], "num_heads": [4], "image_size": 32, "patch_size": 2, "window_size": 4}
_GEMMA4 = {
    "use_bidirectional_attention": "vision",
    "global_head_dim": 512,
    "layer_types": _BOTH * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
}
_CODEC = {"upsample_groups": 32, "num_filters": 4, "upsampling_ratios": [2, 2]}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}

_ATOMS = {"num_spatial_rope_pairs_per_axis": 1, "num_uid_rope_pairs": 1}
_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_ADAPTER = {"adapter_config": {"vision_feature_layer": [1, 0]}}

#: What a configuration needs in order to be made at all.
DEFAULTS = {"gemma4_assistant": {"text_config": _ASSISTANT}}
SETTINGS: dict[str, dict[str, Any]] = {
    "gemma4_assistant": {"text_config": _ASSISTANT, "backbone_hidden_size": 16},
    "gemma4_unified_assistant": {"backbone_hidden_size": 16},
    "molmo2": _ADAPTER,
    "molmo3": _ADAPTER,
    "blt": {
        "local_attention_window_len": 5,
        "encoder_hash_byte_group_vocab": 64,
        "patch_in_forward": False,
        "encoder_config": {"hidden_size_global": 32},
        "decoder_config": {"hidden_size_global": 32},
    },
    "pi0": {"chunk_size": 6},
    "pi05": {"chunk_size": 6},
    "sam2": {"hidden_size": 96},
    "sam3": {"image_size": 56, "window_size": 2, "global_attn_indexes": [1]},
    "rf_detr": {"image_size": 112},
    "clap": {
        "depths": [2],
        "num_attention_heads": [4],
        "num_hidden_layers": 1,
        "patch_embeds_hidden_size": 32,
        "spec_size": 64,
        "num_mel_bins": 32,
    },
    "cohere_compass": {"rope_parameters": dict.fromkeys(_BOTH, _THREE_AXES["rope_parameters"])},
    "diffusion_gemma": {"text_config": _EXPERTS, "canvas_length": 9},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "edgetam_video": {"perceiver_resampler_num_latents_2d": 4},
    "esmc": {"num_key_value_heads": 4},
    "esmfold2": {
        "atom_encoder": _ATOMS,
        "structure_head": {"diffusion_module": {"atom_encoder": _ATOMS | {"output_dim": 32}}},
        "esmc_config": {"num_key_value_heads": 4},
    },
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_unified": {"text_config": _GEMMA4},
    "glm5_next": {"index_kpool": 2, "qk_rope_head_dim": 0, "head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 1, "L_cycles": 1, "embedding_scale": 1.0},
    "kolibri1_1": {
        "head_dim": 16,
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "index_pool_size": 16,
        "index_compression": 2,
        "index_num_heads": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 2,
    },
    "longt5": {"encoder_attention_type": "transient-global"},
    "mimi": _CODEC,
    "minimax": {"layer_types": ["full_attention", "linear_attention"]},
    "minimax_m3_vl": {
        "layer_types": ["full_attention", "minimax_m3_sparse"],
        "index_n_heads": 2,
        "index_topk_blocks": 3,
        "rotary_dim": 4,
    },
    "ministral": {"head_dim": 8},
    "moonshine_streaming": {"sliding_windows": [[5, 3], [5, 0]], "num_key_value_heads": 4},
    "nemotron_asr_streaming": {"default_num_lookahead_tokens": 1, "subsampling_conv_channels": 8},
    "neomme": {"head_dim": 16},
    "paddleocr_vl": _THREE_AXES,
    "pocket_tts_audio_tokenizer": _CODEC,
    "qwen2_5_omni": _THREE_AXES,
    "qwen2_5_vl": _THREE_AXES,
    "qwen2_vl": _THREE_AXES,
    "qwen4_exp": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "lsh"]},
    "swin": _SWIN,
    "swin2sr": _SWIN,
    "swinv2": _SWIN,
    "unlimited_ocr": {"num_key_value_heads": 4},
    "weathernext2": {"attention_bandwidth": 8},
    "zaya": {"num_experts_per_tok": 1, "layer_types": ["hybrid_sliding", "hybrid"]},
}


#: Its indexer takes all padding to be on the left, and otherwise reads the states of padded
#: tokens, in which `sdpa`, too, differs from eager.
LEFT_PADDING_ONLY = {"kolibri1_1"}


def _real(length: int) -> torch.Tensor:
    return (torch.arange(length) < torch.tensor([[length], [length * 3 // 5]])).long()


def _ids(length: int) -> torch.Tensor:
    return torch.randint(4, 64, (2, length))


def _acting() -> dict[str, Any]:
    seen = {
        "inputs_embeds": randn(2, 20, 32),
        "pixel_values": randn(0),
        "attention_mask": _real(20),
    }
    return seen | {"action_embeds": randn(2, 7, 32)}


def _drafting() -> dict[str, Any]:
    heads = {"sliding_attention": 8, "full_attention": 512}
    shared = {name: (randn(2, 2, 20, size), randn(2, 2, 20, size)) for name, size in heads.items()}
    inputs = {"inputs_embeds": randn(2, 1, 32), "position_ids": torch.full((2, 1), 20)}
    return inputs | {"shared_kv_states": shared, "attention_mask": _real(20).flip(1)}


def _folding() -> dict[str, Any]:
    """Eight residues of five atoms each."""
    owners = (torch.arange(40) // 5).expand(2, -1)
    features = randn(2, 40, 3), randn(2, 40), _real(40).bool(), randn(2, 40, 128), randn(2, 40, 256)
    atoms = transformers.models.esmfold2.modeling_esmfold2.EsmFold2AtomInputs
    inputs = {"atom_inputs": atoms(*features, owners, owners), "num_tokens": 8}
    inputs |= {"res_type_one_hot": randn(2, 8, 33), "profile": randn(2, 8, 33)}
    inputs |= {"deletion_mean": randn(2, 8), "token_bonds": randn(2, 8, 8, 1)}
    names = "token_index", "residue_index", "asym_id", "sym_id", "entity_id"
    return inputs | dict.fromkeys(names, owners[:, ::5])


INPUTS: dict[str, Callable[[], dict[str, Any]]] = {
    "edgetam_video": lambda: {"hidden_states": randn(1, 32, 8, 8)},
    "esmfold2": _folding,
    "weathernext2": lambda: {
        "hidden_states": randn(2, 24, 32),
        "attention_mask": torch.rand(3, 1, 8, 24) < 0.5,
        "conditioning": randn(2, 32),
    },
    "gemma4_assistant": _drafting,
    "liquid_codec": lambda: {"latents": randn(2, 48, 20)},
    "sam2": lambda: {"pixel_values": randn(1, 3, 256, 256)},
    "sam3": lambda: {"pixel_values": randn(1, 3, 56, 56)},
    "rf_detr": lambda: {"pixel_values": randn(1, 3, 112, 112)},
    "gemma4_unified_assistant": _drafting,
    "clap": lambda: {"input_features": randn(2, 1, 128, 32)},
    "blt": lambda: {
        "input_ids": _ids(20),
        "patch_lengths": torch.tensor([[1, 4, 7, 2, 7]] * 2),
        "use_cache": False,
    },
    "pi0": _acting,
    "pi05": lambda: _acting() | {"timestep_embeds": randn(2, 32)},
    "deepseek_ocr2": lambda: {"inputs_embeds": randn(2, 20, 32), "num_patches": 8},
    "diffusion_gemma": lambda: {"input_ids": _ids(20), "decoder_input_ids": _ids(9)},
    "esmc": lambda: {"input_ids": _ids(20), "sequence_id": torch.randint(3, (2, 20))},
    "mimi": lambda: {"input_values": randn(2, 1, 256)},
    "moonshine_streaming": lambda: {"input_values": randn(2, 8000), "attention_mask": _real(8000)},
    "muse_glimmer_assistant": lambda: {
        "noise_embeds": randn(2, 4, 32),
        "context_hidden_states": randn(2, 20, 160),
        "attention_mask": _real(24),
    },
    "nemotron_asr_streaming": lambda: {"input_features": randn(2, 160, 80)},
    "pocket_tts_audio_tokenizer": lambda: {"input_values": randn(2, 1, 256)},
    "qwen3_omni_moe": lambda: {"inputs_embeds": randn(2, 20, 32)},
    "voxtral_realtime": lambda: {"input_ids": _ids(20), "t_cond": randn(1, 1, 32)},
}
