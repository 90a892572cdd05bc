"""`transformers`, ONNX Runtime and CTranslate2, each at the best settings that we found."""

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
tokenizer_of = cache(transformers.AutoTokenizer.from_pretrained)


def in_sorted_batches(
    name: str, size: int, work: Callable[[dict], Sequence], **options: object
) -> Callable[[Sequence], list]:
    """`work` gets padded NumPy arrays. An item is a text or a pair."""
    tokenizer = tokenizer_of(name)

    def run(texts: Sequence) -> list:
        encoded = tokenizer(list(texts), **options)
        order = np.argsort([len(ids) for ids in encoded.input_ids], kind="stable")
        found = []
        for first in range(0, len(order), size):
            rows = {key: [x[n] for n in order[first : first + size]] for key, x in encoded.items()}
            found += list(work(dict(tokenizer.pad(rows, return_tensors="np"))))
        return [found[place] for place in order.argsort()]

    return run


def forward(network: torch.nn.Module, result: Callable) -> Callable[[dict], Sequence]:
    @torch.inference_mode()
    def work(arrays: dict) -> Sequence:
        inputs = {key: torch.from_numpy(x) for key, x in arrays.items()}
        return result(network(**inputs), inputs)

    return work


def onnx_classifier(name: str, folder: Path) -> Callable[[dict], Sequence]:
    """Exported, fused by ONNX Runtime's optimizer for transformers, and quantized to int8."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    if not (path := folder / f"{Path(name).name}.onnx").exists():
        network = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, attn_implementation="eager"
        )
        inputs = tokenizer_of(name)(["a b c", "a"], padding=True, return_tensors="pt")
        names = ["input_ids", "attention_mask"]
        logging.disable(logging.WARNING)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                network, tuple(inputs[x] for x in names), path, input_names=names, dynamo=False,
                dynamic_axes={x: {0: "batch", 1: "length"} for x in names}, opset_version=17,
            )  # fmt: skip
            sizes = network.config.num_attention_heads, network.config.hidden_size
            optimize_model(str(path), "bert", *sizes, opt_level=0).save_model_to_file(str(path))
            floats = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            # Without VNNI, sums of full-range products saturate, and half the labels change.
            narrow = not any(
                x for name, x in torch.cpu.get_capabilities().items() if "vnni" in name
            )
            quantize_dynamic(
                path, path, per_channel=True, reduce_range=narrow, extra_options=floats
            )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    wanted = [each.name for each in session.get_inputs()]
    return lambda arrays: session.run(None, {x: arrays[x] for x in wanted})[0].argmax(-1)


def ctranslate2_model(kind: str, name: str, folder: Path) -> object:
    """`kind` is Encoder, Generator or Translator."""
    import ctranslate2

    if not (path := folder / f"{Path(name).name}.ct2").exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(path), quantization="int8")
    threads = torch.get_num_threads()
    return getattr(ctranslate2, kind)(str(path), compute_type="int8", intra_threads=threads)


def ctranslate2_classifier(name: str, folder: Path) -> Callable[[dict], Sequence]:
    """It has no heads, so that runs in NumPy, whose one thread leaves the cores to it."""
    encoder = ctranslate2_model("Encoder", name, folder)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    if hasattr(network, "pre_classifier"):
        head = torch.nn.Sequential(network.pre_classifier, torch.nn.ReLU(), network.classifier)
    else:
        head = torch.nn.Sequential(network.bert.pooler.dense, torch.nn.Tanh(), network.classifier)
    dense, bias, last, last_bias = (x.detach().numpy() for x in head.parameters())

    def work(arrays: dict) -> Sequence:
        rows = zip(arrays["input_ids"].tolist(), arrays["attention_mask"].sum(1), strict=True)
        found = encoder.forward_batch([ids[:length] for ids, length in rows])
        hidden = np.einsum("bi,oi->bo", np.array(found.last_hidden_state)[:, 0], dense) + bias
        return (head[1](torch.from_numpy(hidden)).numpy() @ last.T + last_bias).argmax(-1)

    return work
