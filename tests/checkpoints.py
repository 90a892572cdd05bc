"""Small random checkpoints of every family, as `transformers` writes them, and comparisons with it.

Nothing here needs the network.
"""

import atexit
import json
import shutil
import tempfile
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from headway.checkpoint.families import family_of
from headway.nn import Packed

ENCODERS = ["bert", "distilbert", "roberta", "xlm-roberta", "modernbert"]
DECODERS = ["gpt2", "llama", "qwen2", "qwen3"]
FAMILIES = ENCODERS + DECODERS
ENCODER_DECODERS = ["t5", "flan-t5", "bart", "marian"]
CONTEXT = 128
HEADS = {
    "classify": "AutoModelForSequenceClassification",
    "generate": "AutoModelForCausalLM",
    "translate": "AutoModelForSeq2SeqLM",
    "masked": "AutoModelForMaskedLM",
    "tag": "AutoModelForTokenClassification",
    "answer": "AutoModelForQuestionAnswering",
    "bare": "AutoModel",
}

_COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT = _COMMON | {"intermediate_size": 48, "max_position_embeddings": CONTEXT}
_ROBERTA = _BERT | {"max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1}
_LLAMA = _BERT | {"num_key_value_heads": 2, "rope_theta": 500.0}
_T5 = {"d_model": 32, "d_kv": 32, "d_ff": 48, "num_layers": 2, "num_heads": 2}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
_T5 |= {"decoder_start_token_id": 0, "n_positions": CONTEXT}
_BART = {"d_model": 32, "max_position_embeddings": CONTEXT}
for _side in "encoder", "decoder":
    _BART |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 48}
_SETTINGS = {
    "t5": _T5,
    "flan-t5": _T5
    | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1},
    "bart": _BART,
    "marian": _BART
    | {"scale_embedding": True, "activation_function": "swish", "decoder_start_token_id": 2},
    "bert": _BERT,
    "distilbert": _COMMON | {"hidden_dim": 48, "max_position_embeddings": CONTEXT},
    "roberta": _ROBERTA | {"layer_norm_eps": 1e-5},
    "xlm-roberta": _ROBERTA,
    "modernbert": _BERT
    | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 16}
    | {"classifier_pooling": "mean", "cls_token_id": 2, "sep_token_id": 3},
    "gpt2": _COMMON | {"n_positions": CONTEXT},
    "llama": _LLAMA,
    "qwen2": _LLAMA | {"tie_word_embeddings": True},
    "qwen3": _LLAMA | {"head_dim": 16},
}
_TEXT = [topics["specialnames"][:20_000], "Élan, naïve café! 你好 0123456789 good bad great awful"]
_BRACKETS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_ANGLES = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
CHAT_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endfor %}"


def write_checkpoint(folder, family, head=None, labels=("no", "maybe", "yes"), **settings):
    """Returns the folder. `head` is a key of HEADS: by default the one a base model comes with.

    Further keywords are settings of the family's config.
    """
    usual = "translate" if family in ENCODER_DECODERS else "generate"
    head = head or ("masked" if family in ENCODERS else usual)
    tokenizer = small_tokenizer(family)
    ids = {f"{r}_token_id": getattr(tokenizer, f"{r}_token_id") for r in ("pad", "bos", "eos")}
    if head in ("classify", "tag"):
        settings["id2label"] = dict(enumerate(labels))
    settings = _SETTINGS[family] | ids | {"vocab_size": len(tokenizer)} | settings
    config = transformers.AutoConfig.for_model(family.removeprefix("flan-"), **settings)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        network = getattr(transformers, HEADS[head]).from_config(config)
        for weight in network.parameters():  # norms and biases too, or swapping them would pass
            if weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
        if family == "marian":
            network.final_logits_bias.normal_()
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


@cache
def small_tokenizer(family):
    """Of the family's own class, with a few hundred tokens. Shared, so not to be changed."""
    if family in ("bert", "distilbert"):
        return transformers.BertTokenizer(_word_pieces())
    if family == "xlm-roberta":
        return transformers.XLMRobertaTokenizer(_unigrams())
    if family.endswith("t5"):
        scored = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")] + _unigrams()[5:]
        scored = [(piece, score) for piece, score in scored if "\n" not in piece]
        return transformers.T5Tokenizer(scored, extra_ids=0)
    if family == "marian":
        return _marian_tokenizer()
    if family in ("roberta", "bart"):
        return transformers.RobertaTokenizer(*_parts(_byte_pairs(_ANGLES)))
    if family == "modernbert":
        core = _byte_pairs(_BRACKETS)
        core.normalizer = normalizers.NFC()
        core.post_processor = processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", [("[CLS]", 2), ("[SEP]", 3)]
        )
        roles = {f"{token[1:-1].lower()}_token": token for token in _BRACKETS}
        return transformers.TokenizersBackend(tokenizer_object=core, **roles)
    if family == "gpt2":
        return transformers.GPT2Tokenizer(*_parts(_byte_pairs(["<|endoftext|>"])))
    if family == "llama":
        return transformers.LlamaTokenizer(*_sentence_pieces(), add_bos_token=True)
    return transformers.Qwen2Tokenizer(
        *_parts(_byte_pairs(["<|endoftext|>", "<|im_start|>"])),
        extra_special_tokens=["<|im_start|>"],
        chat_template=CHAT_TEMPLATE,
    )


def _marian_tokenizer():
    """Each language has pieces of its own, and the model has two languages to write."""
    folder, pieces = Path(tempfile.mkdtemp()), ["</s>", "<unk>", "<pad>", ">>deu<<", ">>fra<<"]
    atexit.register(shutil.rmtree, folder)
    for name, size in ("source", 200), ("target", 150):
        with (folder / f"{name}.spm").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter("\n".join(_TEXT).splitlines()),
                model_writer=file,
                vocab_size=size,
                character_coverage=1.0,
                minloglevel=2,
            )
        model = sentencepiece.SentencePieceProcessor(str(folder / f"{name}.spm"))
        pieces += map(model.id_to_piece, range(3, size))
    ids = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    (folder / "vocab.json").write_text(json.dumps(ids))
    files = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    with warnings.catch_warnings(action="ignore"):  # of a library that it does not use
        return transformers.MarianTokenizer(*files, source_lang="en", target_lang="gem")


def _parts(core):
    model = json.loads(core.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def _merged(pre_tokenizer, special, alphabet=(), size=400):
    core = tokenizers.Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=[*alphabet], show_progress=False
    )
    core.train_from_iterator(_TEXT, trainer)
    return core


def _byte_pairs(special):
    core = _merged(pre_tokenizers.ByteLevel(False), special, pre_tokenizers.ByteLevel.alphabet())
    core.decoder = tokenizers.decoders.ByteLevel()
    return core


def _sentence_pieces():
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    return _parts(_merged(pre_tokenizers.Metaspace(), special, size=500))


def _pieces():
    """From BPE, whose trainer alone gives the same vocabulary on every run."""
    vocabulary = _merged(pre_tokenizers.Metaspace(), []).get_vocab()
    return sorted(vocabulary, key=vocabulary.get)


def _word_pieces():
    pieces = [p[1:] if p[0] == "▁" else f"##{p}" for p in _pieces() if p.strip("▁\n")]
    tokens = dict.fromkeys([*_BRACKETS, *pieces, *(p[2:] for p in pieces if len(p) == 3)])
    return {token: number for number, token in enumerate(t for t in tokens if "\n" not in t)}


def _unigrams():
    scored = [(piece, -5 - number / 100) for number, piece in enumerate(_pieces())]
    return [*((token, 0.0) for token in _ANGLES), *scored]


def edit_json(path, **changes):
    path = Path(path)
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes), "utf-8")


SPELLED = "[CLS] [SEP][PAD] [MASK] <s> </s><unk> <mask> <|endoftext|> <|im_start|>"
AWKWARD = [
    "Élan, NAÏVE café; e\u0301 ﬁ Ａ ß İ",
    "你好世界，こんにちは 한국어 नमस्ते Привет",
    "👩‍👩‍👧 🙂!! don't WE'LL",
    "  two  spaces   1234567  12 \t tab\u00a0\u200b ",
    "line\nbreak\r\n\n\n  end\n\x00",
    SPELLED,
    "x" * 120,
    " ",
    "",
]


def assert_same_tokens(ours, theirs):
    """For single texts and for pairs, framed and bare."""
    texts, special = AWKWARD, set(theirs.all_special_ids) - {theirs.unk_token_id}
    if isinstance(ours.core.model, tokenizers.models.Unigram):  # there, theirs lets </s> through
        assert special.isdisjoint(ours.encode([SPELLED])[0])
        texts = [text for text in AWKWARD if text != SPELLED]
    assert ours.encode(texts) == theirs(texts, add_special_tokens=False).input_ids
    assert ours.encode(texts, frame=True) == theirs(texts).input_ids
    pairs = theirs(texts[:-1], texts[-2::-1], return_token_type_ids=True)
    encoded = ours.core.encode_batch(list(zip(texts[:-1], texts[-2::-1], strict=True)))
    assert [each.ids for each in encoded] == pairs.input_ids
    assert [each.type_ids for each in encoded] == pairs.token_type_ids
    for ids in pairs.input_ids:
        assert ours.decode(ids) == theirs.backend_tokenizer.decode(ids)


def their_tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model, split_special_tokens=True)


def their_network(model, head, whole=True):
    auto = getattr(transformers, HEADS[head])
    network, report = auto.from_pretrained(model, dtype=torch.float32, output_loading_info=True)
    assert not (whole and any(report.values())), report
    return network


def relative_error(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


def assert_parity(stored, ours, theirs, inputs, gradients=True):
    """Outputs and every gradient agree to 1e-4. Returns the largest error of each."""
    encoded = stored.tokenizer.core.encode_batch(inputs)
    segments = torch.tensor([segment for each in encoded for segment in each.type_ids])
    packed = replace(Packed.of([each.ids for each in encoded]), segments=segments)
    lengths = torch.tensor([len(each) for each in encoded])
    mask = torch.arange(lengths.max()) < lengths[:, None]
    if theirs.config.pad_token_id is None:
        theirs.config.pad_token_id = stored.tokenizer.pad_id
    padded = {"input_ids": packed.layout.pad(packed.ids).where(mask, theirs.config.pad_token_id)}
    if ours.config.segments > 1:
        padded["token_type_ids"] = packed.layout.pad(segments).where(mask, 0)

    with torch.set_grad_enabled(gradients):
        actual, found = ours(packed).logits, theirs(**padded, attention_mask=mask.long())
    expected = torch.stack(found[:2], dim=-1) if ours.config.head == "span" else found[0]
    expected = expected if ours.config.head == "labels" else expected[mask]
    errors = [relative_error(actual, expected)]
    if gradients:
        direction = torch.randn_like(expected)
        actual.backward(direction)
        expected.backward(direction)
        errors.append(_gradient_error(family_of(stored.settings), ours, theirs))
    assert max(errors) < 1e-4, errors
    return errors


def assert_parity_with_source(stored, ours, theirs, sources, targets, gradients=True):
    """As `assert_parity`, for an encoder-decoder."""
    source, target = (Packed.of(stored.tokenizer.encode(x, frame=True)) for x in (sources, targets))
    masks = [each.layout.mask("cpu") for each in (source, target)]
    padded = source.layout.pad(source.ids), target.layout.pad(target.ids)
    with torch.set_grad_enabled(gradients):
        actual = ours(target, source=source).logits
        expected = theirs(padded[0], masks[0].long(), padded[1]).logits[masks[1]]
    errors = [relative_error(actual, expected)]
    with torch.no_grad():
        unpacked = ours(padded[1], masks[1], source=padded[0], source_mask=masks[0]).logits
        assert relative_error(unpacked[masks[1]], expected) < 1e-4
    if gradients:
        actual.backward(direction := torch.randn_like(expected))
        expected.backward(direction)
        errors.append(_gradient_error(family_of(stored.settings), ours, theirs))
    assert max(errors) < 1e-4, errors
    return errors


def _gradient_error(family, ours, theirs):
    expected = {k.removeprefix(family.prefix): w.grad for k, w in theirs.named_parameters()}
    errors = []
    for name, weight in ours.named_parameters():
        if name == "head.bias":  # theirs is never trained
            continue
        # Stacked, since the gradient of the keys' bias alone is nothing but rounding.
        parts = family.export(name, weight.grad, ours.config)
        wanted = torch.cat([expected[key.removeprefix(family.prefix)] for key in parts])
        errors.append(relative_error(torch.cat(list(parts.values())), wanted))
    return max(errors)
