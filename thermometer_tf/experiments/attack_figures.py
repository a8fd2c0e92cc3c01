"""Attacks at work: their progress, and the images that they make."""

import numpy as np
from matplotlib.figure import Figure

from thermometer_tf.attacks.trace import trace
from thermometer_tf.experiments.canvas import Subject, figure, panels
from thermometer_tf.text import printable


@figure
def attack_steps(subjects: list[Subject], *, num_examples: int = 50, steps: int = 60) -> Figure:
    """Figures 5 and 6: gradient norm and loss by step, for LS-PGA as printed and as it works."""
    canvas, ((norm, loss),) = panels(1, 2, (4.2, 3.8))
    for subject in subjects:
        colour = None
        for name in ("lspga", "lspga_paper") if subject.model.encoder.discrete else ("pgd",):
            curves = trace(
                name,
                subject.model,
                *subject.pixels(num_examples),
                epsilon=subject.run.config.epsilon,
                steps=steps,
            )
            style = "--" if name == "lspga_paper" else "-"
            (line,) = norm.plot(
                curves["gradient_norm"], style, color=colour, label=f"{subject.label}: {name}"
            )
            colour = line.get_color()
            loss.plot(curves["loss"], style, color=colour)
    norm.set(xlabel="Attack step", ylabel="Gradient norm at the network's input")
    loss.set(xlabel="Attack step", ylabel="Cross-entropy of the real image")
    canvas.legend(loc="outside lower center", ncols=2)
    return canvas


@figure
def examples(subjects: list[Subject], *, num_examples: int = 8) -> Figure:
    """Clean images with their true class, adversarial ones with the prediction, and differences."""
    canvas, grid = panels(3 * len(subjects), num_examples, (1.15, 1.3))
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    for subject, rows in zip(subjects, grid.reshape(len(subjects), 3, -1), strict=True):
        pixels, labels, found = subject.attacked(num_examples)
        difference = 0.5 + (found - pixels) / (2 * subject.run.config.epsilon or 1)
        predicted = np.argmax(subject.model(found), axis=1)
        views = (
            (pixels, labels, "Clean"),
            (found, predicted, "Attacked"),
            (difference, None, "Difference"),
        )
        for row, (images, classes, text) in zip(rows, views, strict=True):
            row[0].set_ylabel(f"{subject.label}\n{text}" if images is found else text, fontsize=8)
            for index, image in enumerate(images.clip(0, 1)):
                row[index].imshow(
                    image if image.shape[2] == 3 else image[..., 0], "gray", vmin=0, vmax=1
                )
                if classes is not None:
                    wrong = "" if classes[index] == labels[index] else " (wrong)"
                    row[index].set_title(
                        printable(subject.run.class_names[classes[index]]) + wrong, fontsize=8
                    )
    return canvas
