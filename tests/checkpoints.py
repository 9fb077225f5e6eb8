"""Tiny checkpoints of each model family, with random weights and SmolVLM's vocabulary."""

import re
from functools import partial

import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from photos import MODEL
from safetensors.torch import load_file, save_file

LAYERS, HEAD_DIM, VOCABULARY = 4, 32, 49344
TEXT = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": LAYERS}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
TEXT |= {"max_position_embeddings": 2048, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LLAMA = TEXT | {"model_type": "llama"}
VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 112, "patch_size": 14}
SQUARE = {"height": 112, "width": 112}
CLIP = {"size": {"shortest_edge": 112}, "crop_size": SQUARE}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}PLACEHOLDER{% endif %}{% endfor %};"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def tokenizer(**special):
    return hf.PreTrainedTokenizerFast(
        tokenizer_file=hf_hub_download(MODEL, "tokenizer.json"),
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        add_bos_token=True,
        extra_special_tokens=special,
    )


def template(placeholder):
    return {"chat_template": TEMPLATE.replace("PLACEHOLDER", placeholder)}


def llava(config=hf.LlavaConfig, processor=hf.LlavaProcessor, pixels=None, kv_heads=2, **more):
    words = tokenizer(image_token="<image>")
    return config(
        text_config=LLAMA | {"num_key_value_heads": kv_heads},
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=words.image_token_id,
        image_seq_length=64,
        **more,
    ), processor(
        pixels or hf.CLIPImageProcessor(**CLIP),
        words,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        **template("<image>"),
    )


def llava_next():
    grids = {"image_grid_pinpoints": [[112, 224], [224, 112], [224, 224], [112, 336]]}
    pixels = hf.LlavaNextImageProcessor(**CLIP, **grids)
    return llava(hf.LlavaNextConfig, hf.LlavaNextProcessor, pixels, **grids)


def qwen(config, processor, video, vision, rope=None, patch=14):
    names = {"image": "image_pad", "video": "video_pad"}
    names |= {name: name for name in ("vision_start", "vision_end")}
    words = tokenizer(**{f"{name}_token": f"<|{token}|>" for name, token in names.items()})
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]} | (rope or {})
    size = {"shortest_edge": 16 * patch**2, "longest_edge": 400 * patch**2}
    return config(
        text_config=TEXT | {"rope_parameters": rope, "head_dim": HEAD_DIM},
        vision_config={"depth": 2, "num_heads": 2, "patch_size": patch} | vision,
        **{f"{name}_token_id": getattr(words, f"{name}_token_id") for name in names},
    ), processor(
        hf.Qwen2VLImageProcessor(size=size, patch_size=patch),
        words,
        video(size=size, patch_size=patch),
        **template("<|vision_start|><|image_pad|><|vision_end|>"),
    )


def qwen2_vl():
    vision = {"embed_dim": 64, "hidden_size": 128, "mlp_ratio": 1}
    return qwen(hf.Qwen2VLConfig, hf.Qwen2VLProcessor, hf.Qwen2VLVideoProcessor, vision)


QWEN_VISION = {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 128}


def qwen2_5_vl():
    vision = QWEN_VISION | {"fullatt_block_indexes": [1]}
    return qwen(hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, vision)


def qwen3_vl():
    vision = QWEN_VISION | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64}
    classes = hf.Qwen3VLConfig, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor
    return qwen(*classes, vision, {"mrope_interleaved": True}, patch=16)


def internvl():
    words = tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    return hf.InternVLConfig(
        text_config=TEXT | {"model_type": "qwen2"},
        vision_config=VISION,
        image_token_id=words.context_image_token_id,
        image_seq_length=16,
        tie_word_embeddings=False,
    ), hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size=SQUARE, crop_to_patches=True, max_patches=6),
        words,
        hf.InternVLVideoProcessor(size=SQUARE),
        image_seq_length=16,
        **template("<IMG_CONTEXT>"),
    )


def gemma3():
    """Its window is shorter than a prompt, and an image that is not near square is cropped too."""
    words = tokenizer(
        boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
    )
    words.add_tokens(["\n" * count for count in range(1, 5)])
    text = {"head_dim": HEAD_DIM, "query_pre_attn_scalar": 48, "sliding_window": 70}
    text["layer_types"] = ["sliding_attention", "full_attention"] * 2
    crops = {"pan_and_scan_min_crop_size": 32, "pan_and_scan_max_num_crops": 3}
    crops |= {"do_pan_and_scan": True, "pan_and_scan_min_ratio_to_activate": 1.2}
    return hf.Gemma3Config(
        text_config=TEXT | text,
        vision_config=VISION | {"vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
        image_token_index=words.image_token_id,
    ), hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(size=SQUARE),
        words,
        image_seq_length=16,
        **template("<start_of_image>"),
    )


def idefics3():
    words, tile = tokenizer(image_token="<image>"), {"longest_edge": 112}
    return hf.Idefics3Config(
        text_config=LLAMA, vision_config=VISION, image_token_id=words.image_token_id, pad_token_id=0
    ), hf.Idefics3Processor(
        hf.Idefics3ImageProcessor(size={"longest_edge": 224}, max_image_size=tile),
        words,
        image_seq_len=16,
        **template("<image>"),
    )


def deepseek_vl():
    words = tokenizer(image_token="<image>")
    return hf.DeepseekVLConfig(
        text_config=LLAMA,
        vision_config=VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_id=words.image_token_id,
        tie_word_embeddings=False,
    ), hf.DeepseekVLProcessor(
        hf.DeepseekVLImageProcessor(size=SQUARE), words, num_image_tokens=64, **template("<image>")
    )


FAMILIES = [llava, llava_next, qwen2_vl, qwen2_5_vl, qwen3_vl, internvl, gemma3, idefics3]
FAMILIES = {family.__name__: family for family in [*FAMILIES, deepseek_vl]}
BUILDERS = FAMILIES | {"one_kv_head": lambda: llava(kv_heads=1)}
VISION_MIXING = re.compile(r"(vis\w+)\..*(attn\.(out_)?proj|projection_layer)\.weight")


@torch.no_grad()
def build(name, folder):
    """Its vision tower mixes no patches, so each image token depends on its own pixels alone."""
    config, processor = BUILDERS[name]()
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for key, weights in model.named_parameters():
        weights += 0.1 * torch.randn_like(weights)
        weights *= not VISION_MIXING.search(key)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if hasattr(model.model, "vision_tower") and name != "internvl":
        # Published checkpoints have a level that transformers no longer saves, and vLLM needs.
        tensors = load_file(file := folder / "model.safetensors")
        deeper = partial(re.sub, "^vision_tower", "vision_tower.vision_model")
        save_file({deeper(key): tensor.clone() for key, tensor in tensors.items()}, file)


@torch.no_grad()
def add_adapter(model, folder):
    """Writes a LoRA adapter as PEFT does, and merges it into `model`."""
    tensors, targets = {}, ["q_proj", "k_proj", "v_proj"]
    torch.manual_seed(1)
    for name, module in model.named_modules():
        if "language_model" in name and name.endswith(tuple(targets)):
            down, up = torch.randn(8, module.in_features), torch.randn(module.out_features, 8) / 40
            module.weight += up @ down
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = f'{{"r": 8, "lora_alpha": 8, "target_modules": {targets}}}'.replace("'", '"')
    (folder / "adapter_config.json").write_text(settings)
