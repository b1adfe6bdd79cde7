"""Models that see and write, and components of diffusion pipelines, validate and export with no option."""

import copy
import shutil
from functools import partial
from pathlib import Path

import model_folders
import onnx
import pytest
import torch
import transformers
from support import check, failed

import zoo
from zoo.tasks.media.base import SAMPLES as SHIPPED

judge = partial(zoo.validate_model, device="cpu")
BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
CROSSING = BLOCKS | {"cross_attention_dim": 12, "attention_head_dim": 2, "sample_size": 8}
CROSSING |= {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
UNET = CROSSING | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "in_channels": 4}
JOINT = HEADS | {"joint_attention_dim": 12, "pooled_projection_dim": 6}
ADDED = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 30}
COMPONENTS = {
    "unet": ("UNet2DConditionModel", UNET),
    "dit": ("DiTTransformer2DModel", HEADS | {"sample_size": 8, "num_embeds_ada_norm": 10}),
    "sdxl": ("UNet2DConditionModel", UNET | ADDED),
    "ddpm": ("UNet2DModel", BLOCKS | {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}),
    "vae": ("AutoencoderKL", {"block_out_channels": (8,), "norm_num_groups": 4}),
    "controlnet": ("ControlNetModel", {key: CROSSING[key] for key in CROSSING if key != "sample_size"}),
    "pixart": (
        "PixArtTransformer2DModel",
        HEADS | {"sample_size": 8, "caption_channels": 12, "cross_attention_dim": 16},
    ),
    "sd3": ("SD3Transformer2DModel", JOINT | {"sample_size": 8, "caption_projection_dim": 16}),
    "flux": ("FluxTransformer2DModel", JOINT | {"num_single_layers": 1, "axes_dims_rope": (2, 2, 4)}),
}


def component(name, **changes):
    kind, settings = COMPONENTS[name]
    torch.manual_seed(0)
    module = getattr(pytest.importorskip("diffusers"), kind)(**settings | changes)
    for weight in module.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    module.save_pretrained("component")
    return module.eval()


def llava(with_a_processor):
    small = model_folders.SMALL
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**small, image_size=32, patch_size=16),
        text_config=transformers.LlamaConfig(**model_folders.DECODER | {"vocab_size": 321}),
        image_token_index=320,
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    (module := transformers.LlavaForConditionalGeneration(config)).save_pretrained("llava")
    if with_a_processor:
        words = transformers.PreTrainedTokenizerFast(tokenizer_object=model_folders.byte_tokenizer(), eos_token="</s>")
        words.add_tokens(["<image>"], special_tokens=True)
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
        settings = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        transformers.LlavaProcessor(images, words, 16, **settings).save_pretrained("llava")
    return module.eval()


@pytest.mark.parametrize("with_a_processor", [False, True])
def test_the_vision_tower_runs_by_default(with_a_processor):
    port = copy.deepcopy(llava(with_a_processor))
    report = judge("./llava", candidate=port)
    assert report.passed and report.task == "describe" and ("noise" in report.batch) != with_a_processor, report.summary
    place = next(name for name, _ in port.named_modules() if name.endswith("layers.1.mlp.fc2"))
    port.get_submodule(place).register_forward_hook(lambda _, inputs, result: result * 1.01)
    assert judge("./llava", candidate=port, checks="inference").culprit == place
    assert not any(layer._forward_hooks for name, layer in port.named_modules() if name != place)


def test_an_image_of_data_takes_the_text_of_its_name(recwarn):
    llava(True)
    Path("data").mkdir()
    shutil.copy(SHIPPED / "test-brick.jpg", "data/wall.JPG")
    batches = []
    for text in ("A wall.", "A wall of bricks, seen from below."):
        Path("data/wall.txt").write_text(text)
        batches.append(judge("./llava", data="data", checks="inference", probe="none").batch)
    assert batches[0] != batches[1] and not [one for one in recwarn if "skipped" in str(one.message)]


def test_a_model_that_sees_exports():
    llava(True)
    zoo.convert_checkpoint("./llava", "llava.onnx")
    assert onnx.load("llava.onnx").graph.input[0].type.tensor_type.shape.dim[1].dim_param == "sequence"
    report = judge("./llava", candidate="llava.onnx")
    assert report.passed and "3, 32, 32" in report.batch, report.summary


@pytest.mark.parametrize(
    "name", [name if name in ("unet", "dit") else pytest.param(name, marks=pytest.mark.slow) for name in COMPONENTS]
)
def test_a_component_validates_and_exports(name):
    module = component(name)
    report = judge("./component", candidate=module)
    assert report.passed and report.task == "denoise" and check(report, "training.gradients").compared, report.summary
    assert not any("no batch" in note for note in zoo.convert_checkpoint("./component", "model.onnx").notes)


def test_a_components_config_is_judged_and_its_class_must_be_the_librarys():
    component("vae")
    shutil.copytree("component", "copy")
    Path("component/model_index.json").write_text(
        '{"unet": ["diffusers", "UNet2DModel"]}'
    )  # as early pipelines have it
    assert judge("./component", candidate="copy", checks="inference").passed
    model_folders.edit_json("copy/config.json", scaling_factor=0.5)
    assert failed(judge("./component", candidate="copy", checks="inference")) == ["weights.settings"]
    model_folders.edit_json("copy/config.json", _class_name="DiffusionPipeline")
    with pytest.raises(zoo.BadInput, match="none of diffusers' models"):
        judge("./copy")
