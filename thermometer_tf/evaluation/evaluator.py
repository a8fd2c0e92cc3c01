"""Puts each chunk of images through certificates, the ensemble and the named attacks."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import thermometer_tf
from thermometer_tf.bounds.verifier import Verdicts
from thermometer_tf.data.chunks import Batches, chunks
from thermometer_tf.errors import UserError
from thermometer_tf.evaluation import ensemble, proposers
from thermometer_tf.evaluation.adversarial_file import AdversarialFile
from thermometer_tf.evaluation.certify import Certifier
from thermometer_tf.evaluation.diagnostics import diagnose
from thermometer_tf.evaluation.ensemble import Pass
from thermometer_tf.evaluation.forecast import warn_if_long
from thermometer_tf.evaluation.journal import Journal
from thermometer_tf.evaluation.standings import BRANCHING, Bench, Standings
from thermometer_tf.evaluation.tally import Tally, caveats
from thermometer_tf.graph.precision import full_precision
from thermometer_tf.graph.value import UnprovableError
from thermometer_tf.models.classifier import Classifier
from thermometer_tf.progress import progress_bar
from thermometer_tf.reports.report import ENSEMBLE, FIGURES, Report
from thermometer_tf.runtime.placement import Placement
from thermometer_tf.settings.evaluation import Evaluation
from thermometer_tf.threat.checks import count_classes

_CONTRADICTION = "An attack broke a proved image. This is a bug: please report it."


class Evaluator:
    """Compiles once, and can be called again after the model's weights change.

    Args:
        source: a model on which to make a black-box transfer attack.
        functions: the user's own attacks.
        paper_steps: the default length of lspga_paper.
    """

    def __init__(
        self,
        model: Classifier,
        placement: Placement,
        settings: Evaluation,
        *,
        source: Classifier | None = None,
        functions: Sequence[Callable[..., Any]] = (),
        paper_steps: int | None = None,
    ) -> None:
        self.model, self.placement, self.settings, self._source = model, placement, settings, source
        self._certifier = Certifier(model, placement)
        self._judge, self._attacker = self._certifier.judge, self._certifier.attacker
        self._prover = self._certifier.prover if settings.certify else None
        self._named = ensemble.named(model.encoder, settings, paper_steps)
        self._notes: list[str] = []
        self._transfer = source and proposers.transferred(source, placement, settings.attack_steps)
        self._own: dict[str, proposers.Proposer] = {}
        taken = ["examples", "transfer", "rescored", *FIGURES, *settings.attacks]
        for function in functions:
            row = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
            while row in taken or row in self._own:
                row += "'"
            self._own[row] = proposers.from_function(function, model, row)

    def __call__(
        self,
        batches: Batches,
        total: int | None,
        *,
        proposals: Any = None,
        names: Sequence[str] = (),
        progress: bool = True,
    ) -> list[Report]:
        """Returns a report for each epsilon of the settings.

        Args:
            proposals: another tool's adversarial images, in the same order.
            names: those of the images, in place of their indices.
        """
        settings, model = self.settings, self.model
        if len(settings.epsilon) != 1 and (settings.save_adversarial or proposals is not None):
            raise UserError("Saving or rescoring adversarial images needs exactly one epsilon.")
        stream = chunks(model, batches)
        if (first := next(stream, None)) is None:
            raise UserError("There are no images to evaluate.")
        tallies = {epsilon: Tally(epsilon, names) for epsilon in sorted(settings.epsilon)}
        seen = 0
        with (
            full_precision(model),
            AdversarialFile(model) as found,
            progress_bar(total, "image", show=progress and self.placement.is_chief) as bar,
        ):
            bench, passes = self._prepare(*first, total)
            for index, (pixels, labels) in enumerate(itertools.chain([first], stream)):
                standings, external = Standings(bench, index, pixels, labels), None
                if proposals is not None:
                    part = proposals[seen : seen + len(pixels)], settings.epsilon[0]
                    external = proposers.checked(model, pixels, *part, "to rescore", seen)
                radii = None
                if settings.radius and self._prover:
                    radii = standings.radii(self._certifier, settings.budget)
                work = len(tallies) * sum(one.cost for one in passes)
                for standings.epsilon, tally in tallies.items():

                    def advance(one: Pass, share: float = len(labels) / work) -> None:
                        bar.update(int(one.cost * share))

                    masks = self._score(standings, passes, external, advance)
                    if settings.diagnostics and index == 0:
                        tally.diagnostics = diagnose(standings, masks.get("transfer"))
                    if (masks.get("certified_accuracy", False) & ~standings.robust).any():
                        raise RuntimeError(_CONTRADICTION)
                    tally.add(standings, masks | {"robust_accuracy": standings.robust}, radii)
                seen += len(labels)
                bar.update(seen - bar.n)
                if settings.save_adversarial:
                    found.add(standings)
            if proposals is not None and len(proposals) != seen:
                raise UserError(
                    f"There are {len(proposals)} images to rescore for {seen} examples."
                )
            if settings.save_adversarial and self.placement.is_chief:
                found.write(settings.save_adversarial, settings.epsilon[0])
        bench.journal.clear()
        notes = self._notes + caveats(model, settings)
        return [tallies[e].report(list(notes), self._method()) for e in settings.epsilon]

    def _prepare(
        self, pixels: np.ndarray, labels: np.ndarray, total: int | None
    ) -> tuple[Bench, list[Pass]]:
        """Finishes setting up, now that the first images have built the model."""
        settings, placement = self.settings, self.placement
        if self._prover:
            try:
                self._prover.check(pixels)
            except UnprovableError as error:
                self._prover, self._notes = None, [str(error)]
        weights = self.model.get_weights() + (self._source.get_weights() if self._source else [])
        context = thermometer_tf.__version__, settings, self._method()
        journal = Journal(settings.work_dir, placement, *context, *weights)
        classes = count_classes(self.model, pixels.shape[1:])
        passes = ensemble.plan(self.model.encoder, classes, settings.budget)
        cost = sum(one.cost for one in passes + self._named) * len(settings.epsilon) * (total or 0)
        warn_if_long(self._judge, self._prover, pixels, labels, max(settings.epsilon), cost)
        keep_images = bool(settings.save_adversarial)
        return Bench(self._judge, self._attacker, journal, settings.seed, keep_images), passes

    def _score(
        self,
        standings: Standings,
        passes: list[Pass],
        external: np.ndarray | None,
        advance: Callable[[Pass], None],
    ) -> dict[str, np.ndarray]:
        """Returns the mask of the images that each row of the report leaves standing."""
        everyone = np.ones_like(standings.correct)
        masks = {"examples": everyone, "clean_accuracy": standings.correct}
        verdicts, budget = Verdicts(~everyone, standings.pixels.copy()), self.settings.budget
        verify = functools.partial(standings.verify, self._certifier.verifier, verdicts)
        if self._prover:
            masks["certified_accuracy"] = verdicts.proved
            verdicts.proved[:] = standings.prove(self._prover)
        for index, one in enumerate(standings.survive(passes, verdicts.proved)):
            masks[ENSEMBLE + one.row] = standings.robust.copy()
            advance(one)
            # One pass breaks most of what can be broken, and a proof costs less than the rest.
            if self._prover and index == 0:
                verify("default" if budget == "thorough" else budget)
        if self._prover and budget != "quick":
            if budget == "thorough":
                verify(budget)
            moved = standings.robust & (verdicts.proposals != standings.pixels).any(axis=(1, 2, 3))
            standings.offer(BRANCHING, lambda *_: verdicts.proposals[moved], moved)
            masks[ENSEMBLE + BRANCHING] = standings.robust.copy()
        masks |= {one.row: standings.attack(one, everyone) for one in self._named}
        if self._transfer:
            masks["transfer"] = standings.offer(
                "transfer", self._transfer, everyone, key="transfer"
            )
        masks |= {row: standings.offer(row, own, everyone) for row, own in self._own.items()}
        if external is not None:
            masks["rescored"] = standings.offer(
                "rescored", lambda *_: external[standings.correct], everyone
            )
        return masks

    def _method(self) -> dict[str, Any]:
        return {
            "seed": self.settings.seed,
            "budget": self.settings.budget,
            "attack_steps": {one.row: one.steps for one in self._named},
            "batch_size": self.placement.batch_size,
            "replicas": self.placement.strategy.num_replicas_in_sync,
            "search_precision": self.placement.dtype.name,
        }
