"""Measures the figures of docs/serving.md. It needs torch and transformers, and downloads SmolLM2.

    python benchmarks/serving.py smol [--dtype bf16]    the example, against PyTorch's greedy tokens
    python benchmarks/serving.py llama                  a decode step of one Llama-7B layer, against its bytes

Times on this CPU are CPU seconds.
"""

import runpy
import statistics
import time
from pathlib import Path

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import ascforge as af
from ascforge.codegen.contents import BuildContents
from ascforge.codegen.manifest import describe_kernels
from ascforge.ir.timing.constants import chip_of

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples/generate.py"))
PROMPT = "Explain in a few sentences why the sky is blue."


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def stored_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.option("--dtype", type=click.Choice(list(EXAMPLE["DTYPES"])), default="f32")
@click.option("--tokens", default=20)
def smol(dtype, tokens):
    repository = EXAMPLE["REPOSITORY"]
    model = AutoModelForCausalLM.from_pretrained(repository, dtype=EXAMPLE["DTYPES"][dtype]).eval()
    tokenizer = AutoTokenizer.from_pretrained(repository)
    prompt = EXAMPLE["encode"](tokenizer, PROMPT)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=tokens, do_sample=False)[
        0, len(prompt) :
    ]
    exported, seconds = timed(EXAMPLE["export"], model, 256)
    print(f"export: {seconds:.1f} s")
    program, seconds = timed(EXAMPLE["build"], exported, 256)
    variants = program._variants
    print(f"compile: {seconds:.1f} s, {len(variants.programs)} variants")
    share = BuildContents(variants).weights.nbytes / stored_bytes(model.parameters())
    print(f"weights.bin: {share:.5f} of the model")
    step = describe_kernels(variants.at(dict.fromkeys(variants.dims, 1)))
    modelled = sum(kernel.estimated_us for kernel in step)
    print(
        f"decode: {len(step)} launches, {model.config.num_hidden_layers} layers, {modelled:.0f} us modelled"
    )
    steps = EXAMPLE["generate"](program, prompt, len(expected))
    reply, (prefill, *decodes) = zip(*(timed(next, steps) for _ in expected), strict=True)
    print(f"simulated: {prefill:.1f} s for {len(prompt)} tokens, {statistics.median(decodes):.1f} s a token")
    same = next((at for at, token in enumerate(reply) if token != expected[at]), len(reply))
    print(f"the first {same} of {len(reply)} tokens are PyTorch's: {tokenizer.decode(reply)!r}")


@main.command()
@click.option("--target", "targets", multiple=True, default=["a2", "950pr"])
def llama(targets):
    """Its few words make the embedding and the head count for little. Their time is included."""
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, vocab_size=16)).bfloat16()
    model = model.to_empty(device="cpu").eval()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.uniform_(-0.03, 0.03)
    decoder = EXAMPLE["Decoder"](model, 2048)
    token = (torch.zeros(1, dtype=torch.int64), torch.arange(1))
    exported, size = torch.export.export(decoder, token), stored_bytes(decoder.state_dict().values())
    for target in targets:
        program = af.compile(exported, target)
        modelled = sum(kernel.estimated_us for kernel in program.kernels)
        least = size / chip_of(program._lowered.target).hbm_rate
        print(f"{target}: {len(program.kernels)} launches, {modelled:.0f} us, {modelled / least:.2f} times")
        print(f"  the {least:.0f} us of its {size / 1e6:.0f} MB at the HBM rate")


if __name__ == "__main__":
    main()
