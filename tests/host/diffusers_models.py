"""Small models that diffusers saves and runs, and running their conversions in ComfyUI.

It shares no code with weightpress. Each function below makes a model, and gives diffusers' output
with the arguments that mean the same to ComfyUI's model. The outputs have ComfyUI's shape.
"""

import json
from pathlib import Path

import comfy.sd
import diffusers
import torch
from comfy.ldm.minimax import model as minimax
from diffusers.loaders import single_file_utils
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from einops import rearrange
from safetensors.torch import load_file
from torch import randn, tensor

T, GUIDANCE = tensor([0.5]), tensor([3.0])
ONE_BLOCK = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 128}
FLUX = ONE_BLOCK | {"num_single_layers": 1}
PACK = "b c (h p) (w q) -> b (h w) (c p q)"
UNPACK = "b (h w) (c p q) -> b c (h p) (w q)"
parts = {}


def build(kind, part="transformer", **config):
    """Every parameter is random, so that two tensors cannot change places unnoticed."""
    model = getattr(diffusers, kind)(**config).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "table" in name or "pos_emb" in name:
            parameter += 0.2 * torch.randn_like(parameter)
    parts[part] = model
    return model


def grid(*sides):
    return torch.cartesian_prod(*map(torch.arange, sides)).float()


def wan(image=False, vace=False):
    x, text, extra = randn(1, 36 if image else 16, 2, 4, 6), randn(1, 512, 4096), {}
    config = ONE_BLOCK | {"num_layers": 2, "ffn_dim": 512, "in_channels": x.shape[1]}
    theirs = {}
    if image:
        config |= {"image_dim": 1280, "added_kv_proj_dim": 256}
        theirs["encoder_hidden_states_image"] = extra["clip_fea"] = randn(1, 257, 1280)
    if vace:
        config |= {"vace_layers": [0], "vace_in_channels": 96}
        theirs["control_hidden_states"] = control = randn(1, 96, 2, 4, 6)
        extra = {"vace_context": control[:, None], "vace_strength": [1.0]}
    model = build("WanVACETransformer3DModel" if vace else "WanTransformer3DModel", **config)
    return model(x, T * 1000, text, **theirs).sample, (x, T * 1000, text), extra


def like_flux(model, text, text_ids=None, **theirs):
    x = randn(1, 16, 4, 6)
    text_ids = torch.zeros(text.shape[1], 3) if text_ids is None else text_ids
    theirs = {"img_ids": grid(1, 2, 3), "txt_ids": text_ids} | theirs
    out = model(rearrange(x, PACK, p=2, q=2), encoder_hidden_states=text, timestep=T, **theirs)
    return rearrange(out.sample, UNPACK, h=2, p=2, q=2), (x, T, text)


def flux():
    model, y = build("FluxTransformer2DModel", **FLUX, guidance_embeds=True), randn(1, 768)
    result = like_flux(model, randn(1, 5, 4096), pooled_projections=y, guidance=GUIDANCE)
    return *result, {"y": y, "guidance": GUIDANCE}


def chroma():
    model = build("ChromaTransformer2DModel", num_layers=1, num_single_layers=1)
    # ComfyUI always makes the 344 modulations of the full model, and the last layer takes the last.
    model.time_text_embed = type(model.time_text_embed)(16, 344)
    return *like_flux(model, randn(1, 5, 4096)), {"guidance": tensor([0.0])}


def longcat():
    model = build("LongCatImageTransformer2DModel", **FLUX)
    text_ids = torch.arange(5.0)[:, None] * tensor([0, 1, 1])
    return *like_flux(model, randn(1, 5, 3584), text_ids), {}


def flux2():
    model = build("Flux2Transformer2DModel", **FLUX, joint_attention_dim=512)
    x, text = randn(1, 128, 2, 3), randn(1, 5, 512)
    ids = {"img_ids": grid(1, 2, 3, 1), "txt_ids": grid(1, 1, 1, 5)}
    out = model(rearrange(x, PACK, p=1, q=1), text, T, guidance=GUIDANCE, **ids).sample
    return rearrange(out, UNPACK, h=2, p=1, q=1), (x, T, text), {"guidance": GUIDANCE}


def qwen_image():
    """With a reference image, on which the setting ``zero_cond_t`` acts."""
    model = build("QwenImageTransformer2DModel", num_layers=1, zero_cond_t=True)
    x, reference, text = randn(1, 16, 4, 8), randn(1, 16, 4, 8), randn(1, 5, 3584)
    tokens = torch.cat([rearrange(one, PACK, p=2, q=2) for one in (x, reference)], 1)
    out = model(tokens, text, timestep=T, img_shapes=[[(1, 2, 4)] * 2]).sample[:, :8]
    extra = {"ref_latents": [reference[:, :, None]]}
    return rearrange(out, UNPACK, h=2, p=2, q=2)[:, :, None], (x[:, :, None], T, text), extra


def krea2():
    heads = {"text_num_attention_heads": 20, "text_num_key_value_heads": 20}
    model = build(
        "Krea2Transformer2DModel",
        **ONE_BLOCK,
        **heads,
        num_key_value_heads=1,
        intermediate_size=768,
    )
    x, text = randn(1, 16, 4, 6), randn(1, 5, 12, 2560)
    ids = torch.cat([torch.zeros(5, 3), grid(1, 2, 3)])
    out = model(rearrange(x, PACK, p=2, q=2), text, T, ids).sample
    return rearrange(out, UNPACK, h=2, p=2, q=2), (x, T, text.flatten(2)), {}


def hunyuan_video():
    model = build("HunyuanVideoTransformer3DModel", **FLUX)
    x, text, y = randn(1, 16, 2, 4, 6), randn(1, 5, 4096), randn(1, 768)
    out = model(x, T * 1000, text, torch.ones(1, 5), y, GUIDANCE * 1000).sample
    return out, (x, T * 1000, text), {"y": y, "guidance": GUIDANCE}


def hunyuan_video_15():
    model = build("HunyuanVideo15Transformer3DModel", **ONE_BLOCK)
    x, text = randn(1, 65, 2, 2, 3), randn(1, 5, 3584)
    glyphs, image = randn(1, 3, 1472), randn(1, 4, 1152)
    second = {"encoder_hidden_states_2": glyphs, "encoder_attention_mask_2": torch.ones(1, 3)}
    out = model(x, T * 1000, text, torch.ones(1, 5), image_embeds=image, **second).sample
    return out, (x, T * 1000, text), {"txt_byt5": glyphs, "clip_fea": image}


def ltx():
    model = build("LTXVideoTransformer3DModel", **ONE_BLOCK, cross_attention_dim=256)
    x, text = randn(1, 128, 2, 2, 3), randn(1, 5, 4096)
    sides = {"num_frames": 2, "height": 2, "width": 3, "rope_interpolation_scale": (8 / 25, 32, 32)}
    out = model(x.flatten(2).mT, text, T * 1000, None, **sides).sample
    return out.mT.reshape(x.shape), (x, T, text, None), {}


def ltx2(newer=False, with_audio=False):
    """The text goes through the connectors. ``newer`` has the options of LTX-2.3.

    In ComfyUI the audio attends to the video after the video has attended to it, and in diffusers
    before. So the audio is compared only in a run in which it does not change the video.
    """
    audio = {"audio_num_attention_heads": 2, "audio_cross_attention_dim": 128}
    options = ("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod")
    config = ONE_BLOCK | audio | dict.fromkeys(options, newer) | {"caption_channels": 192}
    config |= {"cross_attention_dim": 256, "rope_type": "split", "use_prompt_embeddings": not newer}
    model = build("LTX2VideoTransformer3DModel", **config)
    if with_audio:
        model.transformer_blocks[0].audio_to_video_attn.to_out[0].weight.zero_()
        model.transformer_blocks[0].audio_to_video_attn.to_out[0].bias.zero_()
    widths = {"video": 256, "audio": 128} if newer else {"video": 192, "audio": 192}
    sizes = {f"{side}_connector_num_attention_heads": width // 64 for side, width in widths.items()}
    sizes |= {f"{side}_connector_attention_head_dim": 64 for side in widths}
    sizes |= {f"{side}_gated_attn": newer for side in widths}
    connectors = build(
        "LTX2TextConnectors", "connectors", caption_channels=192, rope_type="split", **sizes
    )
    tokens = randn(1, 1024, 384 if newer else 192)
    texts = tokens.split([256, 128], -1) if newer else (tokens, tokens)
    video_text = connectors.video_connector(texts[0], torch.zeros(1, 1, 1, 1024))[0]
    audio_text = connectors.audio_connector(texts[1], torch.zeros(1, 1, 1, 1024))[0]
    x, sound = randn(1, 128, 2, 2, 3), randn(1, 8, 4, 16)
    sides = {"num_frames": 2, "height": 2, "width": 3, "fps": 25, "audio_num_frames": 4}
    inputs = x.flatten(2).mT, sound.transpose(1, 2).flatten(2), video_text, audio_text
    out = model(*inputs, T * 1000, sigma=T * 1000, **sides)
    heard = out.audio_sample.unflatten(2, (8, 16)).transpose(1, 2)
    both = [out.sample.mT.reshape(x.shape), heard][: 1 + with_audio]
    return both, ([x, sound], (T, T), tokens, None), {"audio_length": 4}


def minimax_h3():
    """Its heads are wider than the model, as at full size. At sigma 1, all rows have the time 0."""
    sizes = {"hidden_size": 192, "ffn_dim": 256, "text_dim": 64, "num_refiner_layers": 1}
    sizes |= {"time_embed_hidden_dim": 64, "time_embed_dim": 32, "rope_theta": 5000.0}
    model = build("MiniMaxH3Transformer3DModel", **ONE_BLOCK, **sizes)
    x, sound, text = randn(1, 24, 2, 4, 6), randn(1, 32, 2, 3), randn(1, 5, 64)
    places = minimax.PackedLayout(5, 2, 4, 6, 3).position_ids.float()
    tags = tensor([1] * 5 + [2] * 6 + [0] * 12)
    video, audio, words = (torch.where(tags == tag)[0] for tag in (0, 2, 1))
    inputs = minimax.patchify_video(x)[None], minimax.pack_audio(sound)[None], text
    out = model(*inputs, tensor([0.0]), 0 * tags, tags, places, video, audio, words)
    both = (
        minimax.unpatchify_video(out.sample[0], 2, 2, 3),
        minimax.unpack_audio(out.audio_sample[0]),
    )
    return tuple(-one for one in both), ([x, sound], tensor([1000.0]), text), {}


def cosmos_predict2():
    config = {"num_layers": 1, "num_attention_heads": 16, "rope_scale": (1.0, 4.0, 4.0)}
    model = build("CosmosTransformer3DModel", **config, extra_pos_embed_type=None)
    x, text = randn(1, 16, 1, 4, 6), randn(1, 5, 1024)
    return model(x, T, text, padding_mask=torch.zeros(1, 1, 4, 6)).sample, (x, T, text), {}


def cosmos1():
    build("CosmosTransformer3DModel", **ONE_BLOCK | {"num_layers": 2})


def cogvideox():
    """This is CogVideoX 1.5. For 1.0, ComfyUI spaces the rotary positions unlike diffusers."""
    config = {"num_layers": 1, "num_attention_heads": 8, "use_rotary_positional_embeddings": True}
    model = build("CogVideoXTransformer3DModel", **config, patch_size_t=2, ofs_embed_dim=512)
    x, text = randn(1, 16, 4, 4, 6), randn(1, 5, 4096)
    rope = get_3d_rotary_pos_embed(64, None, (2, 3), 2, grid_type="slice", max_size=(48, 85))
    out = model(x.transpose(1, 2), text, T * 1000, ofs=T, image_rotary_emb=rope).sample
    return out.transpose(1, 2), (x, T * 1000, text), {"ofs": T}


def unet(xl=False):
    down, up = ["CrossAttnDownBlock2D", "DownBlock2D"], ["UpBlock2D", "CrossAttnUpBlock2D"]
    config = {"block_out_channels": (320, 320), "layers_per_block": 1, "cross_attention_dim": 768}
    theirs, extra = {}, {}
    if xl:
        down, up = [down[1], down[0], down[0]], [up[1], up[1], up[0]]
        config = {
            "block_out_channels": (320, 320, 320), "cross_attention_dim": 2048,
            "transformer_layers_per_block": (1, 1, 2), "attention_head_dim": 5,
            "use_linear_projection": True, "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256, "projection_class_embeddings_input_dim": 2816,
        }  # fmt: skip
    model = build(
        "UNet2DConditionModel", "unet", down_block_types=down, up_block_types=up, **config
    )
    if xl:
        pooled, sizes = randn(1, 1280), torch.arange(6.0)
        theirs["added_cond_kwargs"] = {"text_embeds": pooled, "time_ids": sizes[None]}
        extra["y"] = torch.cat([pooled, model.add_time_proj(sizes).reshape(1, -1)], 1)
    x, text = randn(1, 4, 8, 8), randn(1, 5, config["cross_attention_dim"])
    return model(x, T * 1000, text, **theirs).sample, (x, T * 1000, text), extra


def save(folder, name, *options):
    torch.manual_seed(0)
    parts.clear()
    result = globals()[name](**dict.fromkeys(options, True))
    for part, model in parts.items():
        model.save_pretrained(Path(folder, part))
    Path(folder, "model_index.json").write_text(json.dumps({"_class_name": "Pipeline"}))
    torch.save(result, Path(folder, "run.pt"))
    parts.clear()


def error_in_comfyui(folder, path):
    expected, arguments, keywords = torch.load(Path(folder, "run.pt"))
    model = comfy.sd.load_diffusion_model(path, {"dtype": torch.float32}).model
    network = model.diffusion_model
    if isinstance(expected, list):
        x, time, text, mask = arguments
        arguments = x, time, network.preprocess_text_embeds(text, unprocessed=True), mask
    if method := getattr(network, "default_ref_method", None):
        keywords["ref_latents_method"] = method
    result = network(*arguments, transformer_options={}, **keywords)
    pairs = (
        zip(result, expected, strict=False)
        if not torch.is_tensor(expected)
        else [(result, expected)]
    )
    return max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)


def converts_back(folder, path):
    """Whether diffusers' own conversion of the file for Cosmos gives the original tensors."""

    class Kept(dict):
        pop = dict.get  # The function empties its argument before it looks there for the version.

    state = Kept({f"net.{name}": value for name, value in load_file(path).items()})
    back = single_file_utils.convert_cosmos_transformer_checkpoint_to_diffusers(state)
    original = load_file(Path(folder, "transformer", "diffusion_pytorch_model.safetensors"))
    return back.keys() == original.keys() and all(back[k].equal(original[k]) for k in back)
