"""Embeds two sentences with MiniLM through generated kernels, and prints their cosine similarity.

    pip install transformers
    python examples/sentence_similarity.py "A man is playing a guitar." "Someone makes music."

The first run downloads 90 MB from Hugging Face.
"""

import click
from huggingface_hub import hf_hub_download
from transformers import PreTrainedTokenizerFast

import ascforge as af

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def tokenise(sentences):
    """The model's inputs, padded to the longest sentence."""
    path = hf_hub_download(REPOSITORY, "tokenizer.json")
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=path, pad_token="[PAD]")
    return dict(tokenizer(list(sentences), padding=True, return_token_type_ids=True, return_tensors="np"))


@af.jit
def pool(tokens, mask):
    """The mean of each sentence's own tokens, scaled to length 1."""
    total = af.sum(tokens * af.unsqueeze(af.cast(mask, af.DT_FP32), -1), 1)
    return total * af.rsqrt(af.sum(total * total, -1, keepdim=True))


def embed(sentences):
    inputs = tokenise(sentences)
    shapes = {name: array.shape for name, array in inputs.items()}
    program = af.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"), target="a2", shapes=shapes)
    print(program)
    return pool(program.run(inputs)["last_hidden_state"], inputs["attention_mask"])


@click.command(help="Prints the cosine similarity of two sentences, from -1 to 1.")
@click.argument("first", default="A man is playing a guitar.")
@click.argument("second", default="Someone makes music on a stringed instrument.")
def main(first, second):
    embeddings = embed([first, second])
    print(f"similarity: {embeddings[0] @ embeddings[1]:.4f}")


if __name__ == "__main__":
    main()
