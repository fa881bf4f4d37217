import runpy

import numpy as np
import pytest
from click.testing import CliRunner
from suite.models import ROOT


def test_the_similarity_of_two_sentences_is_onnxruntimes(minilm):
    pytest.importorskip("transformers")
    onnxruntime = pytest.importorskip("onnxruntime")
    example = runpy.run_path(ROOT / "examples/sentence_similarity.py")
    sentences = ["A dog runs.", "A puppy is running through the park."]
    result = CliRunner().invoke(example["main"], sentences, catch_exceptions=False)

    # One sentence at a time needs no padding, so this checks the example's masking too.
    session = onnxruntime.InferenceSession(minilm.path, providers=["CPUExecutionProvider"])
    first, second = (session.run(None, example["tokenise"]([text]))[0][0].mean(0) for text in sentences)
    expected = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    assert expected > 0.5
    assert float(result.output.split("similarity:")[1]) == pytest.approx(expected, abs=1e-4)
