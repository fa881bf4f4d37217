import base64
import re
import shutil
import zlib

import numpy as np
import pytest
from cli_tools import save_model
from onnx import helper

from ascforge.driver.load import load_model
from ascforge.driver.options import Options
from ascforge.driver.program import lower

QUIET = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@pytest.fixture(scope="session")
def lowered():
    def lower_file(path, **options):
        loaded = load_model(str(path), Options.parse(**options))
        return lower(loaded.graph, loaded.options).program

    return lower_file


@pytest.fixture(scope="session")
def layers(lowered, tmp_path_factory):
    """Two products that cannot share a kernel, and vector work around them. 1000 rows leave a tail."""
    nodes = [
        helper.make_node("MatMul", ["x", "w1"], ["a"], name="first"),
        helper.make_node("PRelu", ["a", "slope"], ["b"], name="act"),
        helper.make_node("MatMul", ["b", "w2"], ["y"], name="second"),
        helper.make_node("Exp", ["v"], ["e"], name="grow"),
        helper.make_node("Mul", ["e", "gain"], ["z"], name="scale"),
    ]
    shapes = {"w1": (32, 48), "slope": (48,), "w2": (48, 16), "gain": (200,)}
    weights = {name: np.random.default_rng(0).random(shape, np.float32) for name, shape in shapes.items()}
    path = tmp_path_factory.mktemp("layers") / "layers.onnx"
    save_model(path, nodes, {"x": [1000, 32], "v": [1009, 200]}, ["y", "z"], weights)
    return lowered(path, cores=3, ub_bytes=32768)


@pytest.fixture(scope="session")
def unpacked():
    """A page's documents, as JSON text."""
    return lambda page: [
        zlib.decompress(base64.b64decode(packed)).decode()
        for packed in re.findall(rb'octet-stream">(.*?)</script>', page)
    ]


@pytest.fixture(scope="module")
def tab():
    """One for all the tests of a file, since opening it takes longer than most of them."""
    api = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a page from a file. Any console message, script error or other request fails the test."""
    files, complaints, requests = set(), [], set()
    listeners = {
        "console": lambda message: complaints.append(message.text),
        "pageerror": lambda error: complaints.append(error.stack),
        "request": lambda request: requests.add(request.url.partition("#")[0]),
    }

    def open_page(content):
        path = tmp_path / f"page{len(files)}.html"
        path.write_bytes(content)
        files.add(path.as_uri())
        tab.goto(path.as_uri())
        tab.wait_for_selector("main > *")
        return tab

    tab.set_viewport_size({"width": 1500, "height": 1000})
    tab.emulate_media(color_scheme="light")
    tab.mouse.move(0, 0)
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert (complaints, requests) == ([], files)
