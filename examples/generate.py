"""Answers a prompt with a language model, through one build of generated kernels for prefill and decode.

    pip install 'ascforge[torch]' transformers
    python examples/generate.py "What is the capital of France?"

The first run downloads 270 MB from Hugging Face. The kernels are simulated, at a few seconds a token.
"""

import click
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache

import ascforge as af

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


class WrittenAt(Cache):
    """Puts each layer's new keys and values into a decoder's buffers."""

    def __init__(self, decoder, positions):
        super().__init__(layers=[])
        self.decoder, self.positions = decoder, positions

    def update(self, keys, values, layer, *args, **kwargs):
        return (
            self.decoder.get_buffer(f"keys_{layer}").index_copy_(2, self.positions, keys),
            self.decoder.get_buffer(f"values_{layer}").index_copy_(2, self.positions, values),
        )


class Decoder(torch.nn.Module):
    """From some tokens and their positions to the scores of the next. Buffers that it writes are state."""

    def __init__(self, model, context):
        super().__init__()
        self.model, self.context = model, context
        config, depth = model.config, model.model.layers[0].self_attn.head_dim
        shape = (1, config.num_key_value_heads, context, depth)
        for layer in range(config.num_hidden_layers):
            for kind in ("keys", "values"):
                self.register_buffer(f"{kind}_{layer}", torch.zeros(shape, dtype=model.dtype))

    def forward(self, tokens, positions):
        visible = torch.arange(self.context, dtype=torch.int32) <= positions.int()[:, None]
        logits = self.model(
            tokens[None],
            position_ids=positions[None],
            attention_mask=visible[None, None],
            past_key_values=WrittenAt(self, positions),
            logits_to_keep=1,
        ).logits
        return logits.flatten().float()


def export(model, context):
    count = torch.export.Dim("count", min=1, max=context)
    example = (torch.zeros(2, dtype=torch.int64), torch.arange(2))
    return torch.export.export(Decoder(model, context), example, dynamic_shapes=({0: count}, {0: count}))


def build(exported, context, target="a2"):
    return af.compile(exported, target, shapes={"tokens": [(1, context)], "positions": [(1, context)]})


def encode(tokenizer, prompt):
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]


def generate(program, prompt, count):
    """Greedily. The whole prompt goes in at once, and then each new token alone."""
    program.reset()
    tokens, start = prompt, 0
    for _ in range(count):
        positions = np.arange(start, start + len(tokens))
        logits, *_ = program.run({"tokens": np.int64(tokens), "positions": positions}).values()
        tokens, start = [int(logits.argmax())], start + len(tokens)
        yield tokens[0]


@click.command(help="Prints the model's reply to PROMPT.")
@click.argument("prompt", default="What is the capital of France?")
@click.option("--model", "repository", default=REPOSITORY, help="A repository or folder, in Llama's style.")
@click.option("--dtype", type=click.Choice(list(DTYPES)), default="f32")
@click.option("--tokens", type=click.IntRange(min=1), default=20, help="The most to generate.")
@click.option("--context", type=click.IntRange(min=2), default=256, help="The length of the cache.")
@click.option("--target", default="a2")
@click.option("--save", type=click.Path(), help="Also write the build folder here.")
def main(prompt, repository, dtype, tokens, context, target, save):
    tokenizer = AutoTokenizer.from_pretrained(repository)
    given = encode(tokenizer, prompt)
    if len(given) + tokens > context:
        raise click.UsageError(f"the prompt and the reply need --context {len(given) + tokens}")
    model = AutoModelForCausalLM.from_pretrained(repository, dtype=DTYPES[dtype]).eval()
    program = build(export(model, context), context, target)
    click.echo(program, err=True)
    if save:
        program.save(save)
    reply = []
    for token in generate(program, given, tokens):
        if token == tokenizer.eos_token_id:
            break
        shown = tokenizer.decode(reply).rstrip("\N{REPLACEMENT CHARACTER}")
        reply.append(token)
        click.echo(tokenizer.decode(reply).rstrip("\N{REPLACEMENT CHARACTER}")[len(shown) :], nl=False)
    click.echo()


if __name__ == "__main__":
    main()
