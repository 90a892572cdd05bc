"""The first weights of a new network, and of tokens that are new to an old one."""

from dataclasses import replace

import torch
from torch import nn

from headway.config import Config
from headway.nn import Transformer


def initial_network(config: Config) -> Transformer:
    network = Transformer(config)
    if config.norm_first:
        network.zero_outputs()
    for stack in network.stacks if config.embedding_norm else ():  # small weights then learn fast
        nn.init.normal_(stack.embedding.weight, std=0.03)
    if config.vocabulary_bias:
        nn.init.zeros_(network.head.bias)
    return network


@torch.no_grad()
def add_tokens(network: Transformer, known: int, size: int) -> None:
    """Rows from `known` to `size` start near the mean, where they disturb the others least."""
    tables = {stack.embedding.weight for stack in network.stacks} | set(network.head.parameters())
    for table in (weight for weight in network.parameters() if weight in tables):
        old = table[:known]
        noise = torch.randn(size - known, *table.shape[1:]) * old.std(0)
        table.data = torch.cat([old, old.mean(0) + 0.5 * noise])
    network.config = replace(network.config, vocab_size=size)
