"""Trains a small convolutional PReLU network to tell which way the stripes of an image run.

Every step (forward, backward and update) runs in generated kernels: python examples/train_prelu_net.py
"""

import numpy as np

import ascforge as af

BATCH, SIZE, CHANNELS, CLASSES = 16, 8, 8, 4
LEVELS, RATE, SLOPE = 16, 0.1, 0.25


def initial_weights(seed=0):
    he = af.init.he(slope=SLOPE)
    kernel, dense = af.init.FanAxes(in_axis=1, out_axis=0), af.init.FanAxes(in_axis=0, out_axis=1)
    return {
        "conv1": he.initialize("conv1", (CHANNELS, 1, 3, 3), seed=seed, axes=kernel),
        "slope1": np.full(CHANNELS, SLOPE, np.float32),
        "conv2": he.initialize("conv2", (CHANNELS, CHANNELS, 3, 3), seed=seed, axes=kernel),
        "slope2": np.full(CHANNELS, SLOPE, np.float32),
        "dense": he.initialize("dense", (CHANNELS, CLASSES), seed=seed, axes=dense),
        "bias": np.zeros(CLASSES, np.float32),
    }


def quantise(x):
    """Rounds up on the way forward. ceil has no gradient, so the backward pass goes round it."""
    return x + af.stop_gradient(af.ceil(x * LEVELS) / LEVELS - x)


def loss(weights, images, targets):
    x = af.prelu(af.conv(images, weights["conv1"], paddings=1), weights["slope1"])
    x = af.avg_pool(quantise(x), 2)
    x = af.prelu(af.conv(x, weights["conv2"], paddings=1), weights["slope2"])
    logits = af.mean(x, [2, 3]) @ weights["dense"] + weights["bias"]
    return -af.sum(af.log_softmax(logits, 1) * targets) / BATCH


@af.jit
def step(weights, images, targets):
    value, gradients = af.value_and_grad(loss)(weights, images, targets)
    return value, {name: weight - RATE * gradients[name] for name, weight in weights.items()}


def batches(count, seed=0):
    """Noisy stripes in one of four directions, with one-hot targets."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((SIZE, SIZE))
    directions = np.stack([rows, columns, rows + columns, rows - columns])
    for _ in range(count):
        labels = rng.integers(CLASSES, size=BATCH)
        stripes = np.sin(1.3 * directions[labels] + rng.uniform(0, 2 * np.pi, (BATCH, 1, 1)))
        images = stripes + rng.normal(0, 0.2, stripes.shape)
        yield images[:, None].astype(np.float32), np.eye(CLASSES, dtype=np.float32)[labels]


def train(steps=50):
    """Yields the loss of each step."""
    weights = initial_weights()
    for images, targets in batches(steps):
        value, weights = step(weights, images, targets)
        yield float(value)


if __name__ == "__main__":
    for number, value in enumerate(train(), 1):
        if number == 1 or number % 10 == 0:
            print(f"step {number:2}: loss {value:.4f}")
