"""Tiny models that read images, their rows, and transformers' view of both."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from transformers import PreTrainedTokenizerFast

from families.store import drawn
from support import EOS, SMALL, write_tokenizer

STORED = Path(__file__).with_name("stored.npz")
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}: {% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<done>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant: {% endif %}"
)
DONE = 259
PLACEHOLDER = 260  # a family's own tokens follow
TEXT = SMALL | {"vocab_size": 272, "head_dim": 16}
SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 32,
}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 9, "deepstack_visual_indexes": [1]}
# A low base, so that each of the three positions counts.
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2]}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "rope_parameters": ROPE["rope_parameters"] | {"partial_rotary_factor": 1.0},
}
# Its budget is less than an image's tokens, so the indexer chooses among them.
QWEN4 = {
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
    "shared_expert_intermediate_size": 12,
    "ple_layer_ids": [1],
    "ple_embed_dim": 24,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 2,
    "eos_token_id": EOS,
}


def qwen(processor, text, tower):
    ids = {"image": 260, "video": 261, "vision_start": 262, "vision_end": 263}
    return {
        "config": {"text_config": text, "vision_config": tower}
        | {f"{name}_token_id": number for name, number in ids.items()},
        "tokens": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "mark": "<|vision_start|><|image_pad|><|vision_end|>",
        "processor": {"processor_class": processor},
        "images": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 4,
            "size": {"shortest_edge": 128, "longest_edge": 1024},
        },
    }


def smolvlm(name):
    tiles = [f"<row_{row}_col_{column}>" for row in "12" for column in "12"]
    return {
        "config": {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": SIGLIP | {"image_size": 16},
            "image_token_id": PLACEHOLDER,
            "pad_token_id": EOS,
        },
        "tokens": [
            "<image>",
            "<fake_token_around_image>",
            "<global-img>",
            "<end_of_utterance>",
            *tiles,
        ],
        "mark": "<image>",
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "images": {
            "image_processor_type": f"{name}ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
    }


FAMILIES = {
    "qwen2_5_vl": qwen(
        "Qwen2_5_VLProcessor",
        SMALL | {"vocab_size": 272, "num_attention_heads": 2} | ROPE,
        QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": qwen("Qwen3VLProcessor", TEXT | ROPE, QWEN3_TOWER),
    "qwen3_vl_moe": qwen("Qwen3VLProcessor", TEXT | ROPE | EXPERTS, QWEN3_TOWER),
    "qwen3_5": qwen("Qwen3VLProcessor", TEXT | DELTA, QWEN_TOWER | {"num_position_embeddings": 9}),
    "qwen3_5_moe": qwen(
        "Qwen3VLProcessor",
        TEXT | DELTA | EXPERTS | {"shared_expert_intermediate_size": 12},
        QWEN_TOWER | {"num_position_embeddings": 9},
    ),
    "qwen4_moe": qwen(
        "Qwen3VLProcessor",
        TEXT | DELTA | EXPERTS | QWEN4,
        QWEN_TOWER | {"num_position_embeddings": 9},
    ),
    "gemma3": {
        "config": {
            "text_config": TEXT | SLIDING,
            "vision_config": SIGLIP | {"image_size": 24, "vision_use_head": False},
            "mm_tokens_per_image": 9,
            "image_token_index": 260,
            "boi_token_index": 261,
            "eoi_token_index": 262,
        },
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "names": ["image_token", "boi_token", "eoi_token"],
        "mark": "<start_of_image>",
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 9},
        "images": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 24, "width": 24},
        },
    },
    "gemma4": {
        "config": {
            "text_config": TEXT
            | SLIDING
            | {
                "pad_token_id": 0,
                "global_head_dim": 16,
                "use_bidirectional_attention": "vision",
                "hidden_size_per_layer_input": 8,
                "vocab_size_per_layer_input": 272,
            },
            "vision_config": SIGLIP
            | {
                "num_key_value_heads": 2,
                "head_dim": 8,
                "pooling_kernel_size": 2,
                "position_embedding_size": 64,
                "standardize": True,
            },
            "image_token_id": 260,
            "boi_token_id": 261,
            "eoi_token_id": 262,
        },
        "tokens": ["<|image|>", "<|image>", "<image|>", "<|audio|>", "<|audio>", "<audio|>"],
        "names": ["image_token", "boi_token", "eoi_token", "audio_token", "boa_token", "eoa_token"],
        "mark": "<|image|>",
        "processor": {
            "processor_class": "Gemma4Processor",
            "image_seq_length": 70,
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        },
        "images": {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
    },
    "idefics3": smolvlm("Idefics3"),
    "smolvlm": smolvlm("SmolVLM"),
}


def config_of(name):
    return FAMILIES[name]["config"] | {"model_type": name}


def write_base(folder, name="qwen3_vl", layout=None):
    """Writes a checkpoint with the tensors that transformers saves, and with its processor."""
    family = FAMILIES[name]
    folder.mkdir(parents=True)
    layout = layout or json.loads(np.load(STORED)[name].item())
    tensors = {key: drawn(key, **entry) for key, entry in layout.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder, TEMPLATE.replace("MARK", family["mark"]))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(family["tokens"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    named = dict(zip(family.get("names", ()), family["tokens"], strict=False))
    files = {"config.json": config_of(name), "tokenizer_config.json": settings | named}
    if "video_processor" in family["processor"]:
        files["processor_config.json"] = family["processor"] | {"image_processor": family["images"]}
    else:
        files["processor_config.json"] = family["processor"]
        files["preprocessor_config.json"] = family["images"]
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return folder


def picture(width, height, seed=0):
    rng = np.random.default_rng([seed, width, height])
    return Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))


WIDE, TALL, SQUARE = picture(41, 17), picture(15, 38), picture(26, 26)


def user(*parts):
    """Returns a user's turn of texts and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


def assistant(text):
    return {"role": "assistant", "content": text}


PROMPTS = [[user(WIDE, "What?")], [user("No image.")], [user("This", TALL, SQUARE, "or that?")]]
ANSWERS = ["A wide one.", "None", "Both of them."]
CHATS = [{"messages": [*x, assistant(y)]} for x, y in zip(PROMPTS, ANSWERS, strict=True)]


def transformers_processor(folder):
    """An empty video processor stands in for the one that needs torchvision."""
    import transformers
    from transformers.video_processing_utils import VideoProcessorMixin

    images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    videos = VideoProcessorMixin(num_frames=None, fps=None)
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        return transformers.AutoProcessor.from_pretrained(
            folder, image_processor=images, video_processor=videos
        )


def torch_logits(model, processor, prompt, answer_ids):
    """Returns the logits that predict each token of an answer, and the one after it."""
    import torch

    parts = [part for message in prompt for part in message["content"] if isinstance(part, dict)]
    images = [part["image"] for part in parts if part["type"] == "image"]
    text = processor.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    answer = torch.tensor([answer_ids], dtype=torch.long)
    for key in ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"):
        if key in inputs:
            more = answer if key == "input_ids" else answer * 0 + (key == "attention_mask")
            inputs[key] = torch.cat([inputs[key], more], 1)
    return model(**inputs, use_cache=False).logits[0, length - 1 :]


def torch_log_probs(model, processor, prompt, answer):
    """`answer` is a list of ids, or a turn's text."""
    if isinstance(answer, str):
        answer = [*processor.tokenizer.encode(answer, add_special_tokens=False), DONE]
    logits = torch_logits(model, processor, prompt, answer)
    return logits.log_softmax(-1)[range(len(answer)), answer]
