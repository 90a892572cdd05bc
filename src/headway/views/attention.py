"""Every head's attention weights for one text."""

import base64
import copy
import html
import os
import zlib
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway import kernels
from headway.checkpoint.folder import Bundle
from headway.data.text import checked_texts
from headway.decoding.generation import Generator
from headway.errors import DataError, LimitError, OptionError
from headway.nn import MultiHeadAttention, Packed, Transformer
from headway.options import DecodingOptions, as_path
from headway.runtime import Runtime
from headway.text.tokenizer import Tokenizer
from headway.text.windows import Windows
from headway.views.files import check_page, render, write_file

MOST_TOKENS = 512
_MOST_WEIGHTS = 110_000_000  # BERT-large has fewer, at 512 tokens
_OWN_OUTPUT = DecodingOptions(max_new_tokens=48, temperature=0, beams=1, min_new_tokens=0)


class Heads(NamedTuple):
    queries: list[str]  # the tokens that attend
    keys: list[str]  # those that they attend to
    weights: Tensor  # [layers, heads, queries, keys]


@dataclass(repr=False)
class Attention:
    """The kinds that the model lacks are None."""

    encoder: Heads | None = None
    decoder: Heads | None = None
    cross: Heads | None = None

    @property
    def kinds(self) -> dict[str, Heads]:
        return {name: heads for name, heads in vars(self).items() if heads}

    def __repr__(self) -> str:
        shapes = (f"{name} {list(heads.weights.shape)}" for name, heads in self.kinds.items())
        return f"<headway attention: {', '.join(shapes)}>"

    def packed(self) -> list[dict[str, Any]]:
        """For attention.js. A byte holds a weight's square root, which keeps small ones apart."""
        found = []
        for name, (queries, keys, weights) in self.kinds.items():
            roots = b"".join(x.sqrt().mul_(255).round_().byte().numpy().tobytes() for x in weights)
            sizes = {"layers": len(weights), "heads": weights.shape[1]}
            data = base64.b64encode(zlib.compress(roots, 1)).decode()
            found.append({"name": name, "queries": queries, "keys": keys, **sizes, "data": data})
        return found

    def page(self, layer: int | None = None, head: int | None = None) -> str:
        return render(
            "attention.html", kinds=self.packed(), first=[(layer or 1) - 1, (head or 1) - 1]
        )

    def _repr_html_(self) -> str:
        """In a frame, which keeps our scripts and styles apart from the notebook's."""
        return (
            '<iframe title="Attention" sandbox="allow-scripts" style="width:100%;height:680px;'
            f'border:0" srcdoc="{html.escape(self.page())}"></iframe>'
        )

    def save(
        self,
        out: str | os.PathLike[str],
        overwrite: bool = False,
        layer: int | None = None,
        head: int | None = None,
    ) -> None:
        """As a page or a PNG, with the head that `layer` and `head` count from 1 in detail."""
        check_saving(out, overwrite, layer, head)
        layers, heads = max(tuple(each.weights.shape[:2]) for each in self.kinds.values())
        if layer is not None and not (
            layer in range(1, layers + 1) and head in range(1, heads + 1)
        ):
            raise OptionError(f"This model has layers 1 to {layers}, with heads 1 to {heads}.")
        if (path := as_path(out)).suffix.lower() != ".png":
            return write_file(path, self.page(layer, head))
        from headway.views.picture import draw

        return write_file(path, partial(draw, self.kinds, layer, head))


def check_saving(out: object, overwrite: bool, layer: int | None, head: int | None) -> None:
    check_page(out, [".html", ".htm", ".png"], overwrite, "--out")
    if (layer is None) != (head is None):
        raise OptionError("--layer and --head go together.")


def attention_of(
    bundle: Bundle,
    runtime: Runtime,
    text: str,
    pair: str | None,
    target: str | None,
    most: int = MOST_TOKENS,
) -> Attention:
    config, tokenizer = bundle.network.config, bundle.tokenizer
    given = checked_texts([text, *(each for each in (pair, target) if each is not None)])
    writes = config.is_encoder_decoder and config.head == "vocabulary"
    if not text.strip():
        raise DataError("The text is blank.")
    if target is not None and not writes:
        raise OptionError("--target is for an encoder-decoder that writes, such as T5.")
    a_pair = (config.layers + config.is_encoder_decoder * config.decoder_layers) * config.num_heads
    most = min(most, config.max_len, int((_MOST_WEIGHTS / a_pair) ** 0.5))
    too_long = LimitError(f"Attention is drawn for at most {most} tokens. Shorten the text.")
    if max(map(len, given)) > 100 * most:
        raise too_long

    text = bundle.info.get("prompt", {}).get("prefix", "") + text  # as the model was trained
    frame = Windows(tokenizer, 1 << 40, pair is not None)
    (((ids, second),),) = frame.cut([text], None if pair is None else [pair])
    if len(ids) > most:
        raise too_long
    written = [ids[-1], *ids[:-1]]  # what the decoder of a classifier reads
    if writes:
        written = [bundle.decoder_start_id, *_target(bundle, runtime, ids, target)]
        if len(written) > most and target is not None:
            raise too_long
    tokens = Packed.of([ids])
    tokens = replace(tokens, segments=(tokens.positions >= second).long()).to(runtime.device)
    inputs = {"tokens": tokens}
    if config.is_encoder_decoder:
        inputs = {
            "tokens": Packed.of([written := written[:most]]).to(runtime.device),
            "source": tokens,
        }
    with runtime.active():
        weights = _weights(bundle.network, inputs)

    read = _spelled(tokenizer, ids)
    own = _spelled(tokenizer, written) if config.is_encoder_decoder else read
    sides = {"encoder": (read, read), "decoder": (own, own), "cross": (own, read)}
    return Attention(**{name: Heads(*sides[name], each) for name, each in weights.items()})


def _target(bundle: Bundle, runtime: Runtime, source: list[int], target: str | None) -> list[int]:
    """Less the end token, which the decoder never reads."""
    if target is not None:
        return bundle.tokenizer.encode_targets([target], frame=True)[0][:-1]
    return Generator(bundle, _OWN_OUTPUT, runtime).tokens(source)


def _weights(network: Transformer, inputs: dict[str, Any]) -> dict[str, Tensor]:
    """Hooks go on a twin that shares the weights, so other threads may go on using the network."""
    shared = {id(each): each for each in chain(network.parameters(), network.buffers())}
    twin, found = copy.deepcopy(network, shared).eval(), dict[str, list[Tensor]]()

    def without_packing(module: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        return arguments, keywords | {"mask": None}  # one sequence needs none, and gets its weights

    for name, module in twin.named_modules():
        if isinstance(module, MultiHeadAttention):
            layers = found.setdefault("cross" if "cross" in name else name.split(".")[0], [])
            module.register_forward_pre_hook(without_packing, with_kwargs=True)
            module.register_forward_hook(
                lambda _, __, output, to=layers: to.append(output[1].cpu())
            )
    with torch.no_grad(), kernels.tuned(False):
        twin.hidden_states(**inputs)
    return {name: torch.stack(layers) for name, layers in found.items()}


def _spelled(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """Each token with any space before it, which only shows after another token."""
    lead = tokenizer.encode(["a"])[0]
    before = len(tokenizer.decode(lead, special=True))
    texts = [tokenizer.decode([*lead, token], special=True)[before:] for token in ids]
    return [
        text if text and "\ufffd" not in text else tokenizer.spell(token) or "·"
        for token, text in zip(ids, texts, strict=True)
    ]
