"""llama.cpp on a Q8_0 file, through its own C interface, on token ids."""

import re
from pathlib import Path

import gguf
import llama_cpp as lib
import numpy as np
import torch
import transformers

_CONTEXT = 1024


def _convert(name: str, path: Path) -> None:
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, is_llama = network.config, network.config.model_type == "llama"
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_tokenizer_model("no_vocab")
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


@lib.llama_log_callback
def _say_nothing(*_: object) -> None:
    pass


class Llama:
    def __init__(self, name: str, folder: Path, streams: int, flash: bool) -> None:
        if not (path := folder / f"{Path(name).name}.gguf").exists():
            _convert(name, path)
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
