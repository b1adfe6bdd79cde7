"""The models known by name, and the forms that name any other."""

import difflib
import os
import re
from dataclasses import replace
from pathlib import Path

from zoo.checkpoints.reading import format_of
from zoo.checkpoints.table import ONNX
from zoo.errors import BadInput, warn
from zoo.models import diffusers_models
from zoo.models.records import HubFile, ModelRecord, Preprocessing

_IMAGE = (3, 224, 224)
_UNIT_RANGE = Preprocessing(crop_fraction=1.0, mean=(0.0,), std=(1.0,))


def _timm(name: str, variant: str, revision: str, sha256: str) -> ModelRecord:
    weights = HubFile(f"timm/{variant}", revision, sha256)
    # Zero scales would switch the residual branches of random weights off, and hide faults in them.
    arguments = {"zero_init_last": False}
    preprocessing = Preprocessing(0.95, "bicubic")
    return ModelRecord(name, "timm", variant, weights, _IMAGE, preprocessing, arguments, (f"{name}_v1", variant))


def _torchvision(name: str, filename: str, size: int = 224, resize: int = 256, alias: str = "") -> ModelRecord:
    url = f"https://download.pytorch.org/models/{filename}"  # The name ends in the start of the file's SHA-256.
    preprocessing = Preprocessing(size / resize)
    return ModelRecord(name, "torchvision", name, url, (3, size, size), preprocessing, aliases=(alias or name,))


def _hub(name: str, repo: str, revision: str, sha256: str) -> ModelRecord:
    return ModelRecord(name, "hf", repo, HubFile(repo, revision, sha256), aliases=(repo.partition("/")[2],))


def _own(name: str, shape: tuple[int, ...], preprocessing: Preprocessing, *aliases: str) -> ModelRecord:
    return ModelRecord(name, "factory", f"zoo.models.architectures:{name}", None, shape, preprocessing, {}, aliases)


REGISTRY = {
    record.name: record
    for record in (
        _timm(
            "resnet18",
            "resnet18.a1_in1k",
            "491b427b45c94c7fb0e78b5474cc919aff584bbf",
            "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        ),
        _timm(
            "resnet50",
            "resnet50.a1_in1k",
            "767268603ca0cb0bfe326fa87277f19c419566ef",
            "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
        ),
        _torchvision("vgg11", "vgg11-8a719046.pth"),
        _torchvision("vgg19_bn", "vgg19_bn-c79401a0.pth"),
        _torchvision("alexnet", "alexnet-owt-7be5be79.pth"),
        _torchvision("densenet121", "densenet121-a639ec97.pth"),
        _torchvision("densenet201", "densenet201-c1103571.pth"),
        _torchvision("squeezenet1_0", "squeezenet1_0-b66bff10.pth"),
        _own("mobilenetv1_025", _IMAGE, Preprocessing(), "mobilenet0.25", "mobilenetv1_0.25"),
        _torchvision("mobilenet_v2", "mobilenet_v2-7ebf99e0.pth", resize=232, alias="mobilenetv2_1.0"),
        _torchvision("googlenet", "googlenet-1378be20.pth", alias="inception_v1"),
        _torchvision("inception_v3", "inception_v3_google-0cc3c7bd.pth", size=299, resize=342),
        _own("overfeat", (3, 231, 231), Preprocessing()),
        _own("mlp", (1, 28, 28), _UNIT_RANGE, "mnist_mlp"),
        _own("mnist_cnn", (1, 28, 28), _UNIT_RANGE),
        replace(
            _hub(
                "vit_base_patch16_224",
                "google/vit-base-patch16-224",
                "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
                "1cea07110a4a47edc51420b2dda6f3b8b58e7256e8f44b4ea6aa9696162ccb5d",
            ),
            input_shape=_IMAGE,
            aliases=("vit", "vit_base", "vit_b_16"),
        ),
        _hub(
            "distilbert",
            "distilbert/distilbert-base-uncased",
            "12040accade4e8a0f71eabdb258fecc2e7e948be",
            "5e3f1108e3cb34ee048634875d8482665b65ac713291a7e32396fb18f6ff0063",
        ),
        _hub(
            "distilgpt2",
            "distilbert/distilgpt2",
            "2290a62682d06624634c1f46a6ad5be0f47f38aa",
            "e1ff18884359fe8beb795a5f414feb85a6ce3d929ad019c0d958c039d2b94a1b",
        ),
        _hub(
            "minilm",
            "sentence-transformers/all-MiniLM-L6-v2",
            "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
            "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db",
        ),
        _hub(
            "smollm2_135m",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "12fd25f77366fa6b3b4b768ec3050bf629380bac",
            "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
        ),
        _hub(
            "t5_small",
            "google-t5/t5-small",
            "df1b051c49625cf57a3d0d8d3863ed4d13564fe4",
            "bd944e5f1b3ad9b70dd9d00010a517059e19265671076b8b0a4a58d9491842bc",
        ),
        _hub(
            "whisper_tiny",
            "openai/whisper-tiny",
            "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
            "7ebd0e69e78190ffe1438491fa05cc1f5c1aa3a4c4db3bc1723adbb551ea2395",
        ),
        _hub(
            "detr_resnet50",
            "facebook/detr-resnet-50",
            "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
            "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81",
        ),
    )
}


def _squeezed(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())


_SPELLINGS = {_squeezed(name): record for record in REGISTRY.values() for name in (record.name, *record.aliases)}
_LIBRARY_FORM = re.compile(r"(timm|torchvision|hf):(.+)", re.I)
_FACTORY_FORM = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):[A-Za-z_][\w.]*", re.I)


def names_a_model(text: str) -> bool:
    return bool(_squeezed(text) in _SPELLINGS or _LIBRARY_FORM.fullmatch(text) or _FACTORY_FORM.fullmatch(text))


def resolve(text: str) -> ModelRecord:
    if record := _SPELLINGS.get(_squeezed(text)):
        if Path(text, "config.json").is_file():
            warn(f"{text} is read as the registry's model. For the folder of that name, write ./{text}")
        elif text != record.name:
            warn(f"{text} is read as {record.name}")
        return record
    if found := _LIBRARY_FORM.fullmatch(text):
        return _from_library(found[1].lower(), found[2])
    if _FACTORY_FORM.fullmatch(text):
        return ModelRecord(text, "factory", text, registered=False)
    if (folder := Path(text).expanduser()).is_dir() and (folder / "config.json").is_file():
        return _from_library("hf", str(folder))
    if folder.is_file() and format_of(folder) == ONNX:
        return ModelRecord(text, "onnx", str(folder), registered=False)
    raise BadInput(
        f"unknown model {text!r}.{suggestion(text)} `zoo list` shows the names; "
        "other models are timm:NAME, torchvision:NAME, hf:ORG/REPO, a folder with a config.json, file.py:function, "
        "or an .onnx file."
    )


def record_names(record: ModelRecord) -> list[str]:
    """Under which its tolerances and a sweep's results may be stored."""
    if record.registered and record.library == "hf":
        return [record.name, f"hf:{record.architecture}"]
    if record.library == "onnx":
        return [Path(record.name).name if os.path.exists(record.name) else record.name]
    known = _registered(record.library, record.architecture)
    return list(dict.fromkeys([record.name, (known or record).name]))


def suggestion(text: str, known: list[str] | None = None) -> str:
    if known is None and re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not os.path.exists(text.partition("/")[0]):
        return f" For a repo on the hub, write hf:{text}."
    names = {_squeezed(name): name for name in known or ()} or {key: item.name for key, item in _SPELLINGS.items()}
    nearest = dict.fromkeys(names[key] for key in difflib.get_close_matches(_squeezed(text), names, 4))
    return f" Did you mean {' or '.join(list(nearest)[:3])}?" if nearest else ""


def pinned(wanted: HubFile) -> HubFile:
    """A repo of the registry is at the registry's revision, unless another is asked for. The hub ignores case."""
    for file in (record.weights for record in REGISTRY.values() if isinstance(record.weights, HubFile)):
        if file.repo.lower() == wanted.repo.lower() and wanted.revision in (None, file.revision):
            return file
    return wanted


def _registered(library: str, architecture: str) -> ModelRecord | None:
    return next((row for row in REGISTRY.values() if (row.library, row.architecture) == (library, architecture)), None)


def _from_library(library: str, name: str) -> ModelRecord:
    if library == "hf" and diffusers_models.is_component(Path(name)):
        return ModelRecord(f"hf:{name}", "diffusers", name, registered=False)
    if library == "hf" and Path(name).is_dir():
        return ModelRecord(f"hf:{name}", "hf", name, HubFile(name), registered=False)
    if record := _registered(library, name):
        return record
    if library == "hf":
        repo, _, revision = name.partition("@")
        return ModelRecord(f"hf:{name}", "hf", repo, pinned(HubFile(repo, revision or None)), registered=False)
    return ModelRecord(f"{library}:{name}", "timm" if library == "timm" else "torchvision", name, registered=False)
