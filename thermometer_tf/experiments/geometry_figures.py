"""How linear a model is, in a pixel and along directions through an image."""

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from thermometer_tf.experiments.canvas import COLOURS, Subject, figure, panels
from thermometer_tf.text import printable


@figure
def first_layer(subjects: list[Subject], *, filters: int = 4) -> Figure:
    """Figure 1: what the first layer's most sensitive taps make of a pixel's value."""
    canvas, (row,) = panels(1, len(subjects))
    values = np.linspace(0, 1, 256, dtype=np.float32)
    for subject, axes in zip(subjects, row, strict=True):
        greys = np.repeat(values[:, None], subject.run.image_shape[2], axis=1)
        codes = np.asarray(subject.model.encoder(greys))
        kernel = next(
            layer for layer in subject.model.network.layers if hasattr(layer, "kernel")
        ).kernel.numpy()
        responses = np.einsum("vi,hwio->vhwo", codes - codes[0], kernel).reshape(len(values), -1)
        axes.plot(values, responses[:, np.argsort(-np.ptp(responses, axis=0))[:filters]])
        axes.set(title=subject.label, xlabel="Pixel value", ylabel="Change in a tap's output")
    return canvas


@figure
def extrapolation(subjects: list[Subject], *, index: int = 0, reach: float = 1.5) -> Figure:
    """Figure 7: logits along the line through a test image and its adversarial image.

    The line leaves [0, 1], where a discretized model stays in its end buckets.
    """
    canvas, (row,) = panels(1, len(subjects))
    distances = np.linspace(-reach, reach, 301, dtype=np.float32)
    for subject, axes in zip(subjects, row, strict=True):
        pixels, labels, found = subject.attacked(index + 1)
        direction, label = _unit(found[index] - pixels[index]), labels[index]
        logits = np.asarray(
            subject.model(pixels[index] + distances[:, None, None, None] * direction)
        )
        wrong = axes.plot(
            distances, np.delete(logits, label, axis=1), color=COLOURS[4], linewidth=0.8
        )
        true = axes.plot(distances, logits[:, label], color=COLOURS[0], linewidth=2)
        axes.legend(
            [true[0], wrong[0]],
            [f"True class: {printable(subject.run.class_names[label])}", "Other classes"],
        )
        axes.set(
            title=subject.label, xlabel="Distance in the adversarial direction", ylabel="Logit"
        )
    return canvas


@figure
def church_windows(
    subjects: list[Subject], *, num_examples: int = 6, resolution: int = 41
) -> Figure:
    """Figures 9 to 14: the predicted class on a plane through each image. White is correct."""
    canvas, grid = panels(len(subjects), num_examples, (1.4, 1.7), sharex=True, sharey=True)
    offsets = np.linspace(-1, 1, resolution, dtype=np.float32)[:, None, None, None]
    palette = ListedColormap(["white", *COLOURS])
    for subject, row in zip(subjects, grid, strict=True):
        random = np.random.default_rng(0)
        for axes, image, label, found in zip(row, *subject.attacked(num_examples), strict=False):
            across, up = (
                _unit(found - image),
                random.choice(np.array([-1, 1], np.float32), image.shape),
            )
            up = _unit(up - across * np.sum(up * across) / (np.sum(across**2) or 1))
            classes = np.array(
                [
                    np.argmax(subject.model(image + y * up + offsets * across), axis=1)
                    for y in offsets
                ]
            )
            colours = np.where(
                classes == label, 0, 1 + (classes - (classes > label)) % len(COLOURS)
            )
            axes.imshow(
                colours,
                palette,
                vmin=0,
                vmax=len(COLOURS),
                origin="lower",
                extent=(-1, 1, -1, 1),
                interpolation="nearest",
            )
            axes.spines[:].set_visible(True)
            axes.plot(0, 0, "k+")
        row[0].set_title(subject.label, loc="left", fontsize=9)
    canvas.supxlabel("Distance in the adversarial direction", fontsize=9)
    canvas.supylabel("Orthogonal direction", fontsize=9)
    return canvas


def _unit(direction: np.ndarray) -> np.ndarray:
    """Scales a direction so that distances are in the units of epsilon."""
    return direction / (np.abs(direction).max() or 1)
