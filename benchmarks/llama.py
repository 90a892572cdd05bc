"""llama.cpp on a Q8_0 file, through its own C interface, on token ids."""

import json
import re
from pathlib import Path

import gguf
import llama_cpp as lib
import numpy as np
import torch
import transformers

_CONTEXT = 1024


def convert(name: str, folder: Path, with_vocabulary: bool = False) -> Path:
    if (path := folder / f"{Path(name).name}.gguf").exists():
        return path
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, is_llama = network.config, network.config.model_type == "llama"
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_tokenizer_model("gpt2" if with_vocabulary else "no_vocab")
    if with_vocabulary:
        _add_smollm_vocabulary(writer, transformers.AutoTokenizer.from_pretrained(name))
    writer.add_vocab_size(config.vocab_size)
    if is_llama:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    else:
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    family = gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.GPT2
    names = gguf.get_tensor_name_map(family, config.num_hidden_layers)
    for theirs, weight in network.named_parameters():
        weight = weight.detach()
        if re.search(r"\.c_\w+\.weight", theirs):
            weight = weight.T
        if re.search(r"[qk]_proj", theirs):  # it turns neighbours, not halves
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        array, kind = weight.contiguous().numpy(), None
        if weight.dim() == 2 and "wpe" not in theirs:
            array = gguf.quants.quantize(array, kind := gguf.GGMLQuantizationType.Q8_0)
        writer.add_tensor(names.get_name(theirs, (".weight", ".bias")), array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_smollm_vocabulary(
    writer: gguf.GGUFWriter, tokenizer: transformers.TokenizersBackend
) -> None:
    ids, added = range(len(tokenizer)), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if n in added else gguf.TokenType.NORMAL for n in ids]
    )
    writer.add_token_merges(list(map(" ".join, merges)))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


@lib.llama_log_callback
def _say_nothing(*_: object) -> None:
    pass


class Llama:
    def __init__(self, name: str, folder: Path, streams: int, flash: bool) -> None:
        path = convert(name, folder)
        lib.llama_log_set(_say_nothing, None)
        lib.llama_backend_init()
        model = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
        settings = lib.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = max(_CONTEXT, 256 * streams), streams
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int(flash)
        self.context = lib.llama_init_from_model(model, settings)
        self.batch = lib.llama_batch_init(_CONTEXT, 0, 1)
        self.vocabulary = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))

    def generate(self, prompts: list[list[int]], new: int, sampling: dict) -> list[list[int]]:
        lib.llama_memory_clear(lib.llama_get_memory(self.context), False)
        chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        if sampling:
            lib.llama_sampler_chain_add(chain, lib.llama_sampler_init_top_k(sampling["top_k"]))
            lib.llama_sampler_chain_add(chain, lib.llama_sampler_init_top_p(sampling["top_p"], 1))
            lib.llama_sampler_chain_add(chain, lib.llama_sampler_init_dist(0))
        rows, batch, read = [list(prompt) for prompt in prompts], self.batch, [0] * len(prompts)
        for _ in range(new):
            place, ends = 0, []
            for number, row in enumerate(rows):
                for position in range(read[number], len(row)):
                    batch.token[place], batch.pos[place] = row[position], position
                    batch.n_seq_id[place], batch.seq_id[place][0] = 1, number
                    batch.logits[place], place = position == len(row) - 1, place + 1
                ends.append(place - 1)
                read[number] = len(row)
            batch.n_tokens = place
            if lib.llama_decode(self.context, batch):
                raise RuntimeError("llama.cpp could not decode")
            for row, end in zip(rows, ends, strict=True):
                if sampling:
                    row.append(lib.llama_sampler_sample(chain, self.context, end))
                else:
                    logits = lib.llama_get_logits_ith(self.context, end)
                    row.append(int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax()))
        lib.llama_sampler_free(chain)
        return [row[-new:] for row in rows]
