"""Reads the columns of a detector's table from what the graph does to each, or asks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from engines.core.errors import ModelError, Unsettled
from engines.core.plan import BoxTable
from engines.graph.network import Network
from engines.tasks.task import Evidence, ModelFile
from engines.tasks.yolo import box_geometry
from engines.tasks.yolo.columns import BOX, ProbedTable, arrangements
from engines.tasks.yolo.probes import WILD_LOGIT, TailProbes

FACE_LANDMARK_FIELDS = 10
_WITH_OBJECTNESS = ("yolov5", "yolox", "darknet", "yolov5_face")
_CORNERS = ("corners", "corners_scores")
_NUMBERED = ("corners", "centres")


@dataclass(frozen=True)
class FoundTable:
    table: BoxTable
    class_count: int
    probed: ProbedTable
    prototypes: str | None = None
    keypoint_shape: tuple[int, int] | None = None


def find_table(network: Network, names: Sequence[str], model: ModelFile, evidence: Evidence) -> FoundTable | None:
    """Raises Unsettled where some of these tensors may be boxes, and it cannot be told how to read them."""
    tried, question = list(arrangements(network, names)), None
    if not tried:
        return None
    try:
        probes = TailProbes(network, list(dict.fromkeys(part.tensor for parts in tried for part in parts)))
    except ModelError:
        return None  # layers that fail on other values than their own decode no boxes
    for parts in tried:
        trial = Evidence()
        try:
            found = _TableReading(network, ProbedTable(parts, probes), model, trial).read()
        except Unsettled as error:
            question = question or error
            continue
        if found:
            evidence.extend(trial)
            return found
    if question:
        raise question
    return None


class _TableReading:
    def __init__(self, network: Network, probed: ProbedTable, model: ModelFile, evidence: Evidence) -> None:
        self._network, self._probed, self._evidence = network, probed, evidence
        self._settings, self._metadata, self._output = model.settings, model.metadata, model.settings.output
        self._height, self._width = network.shapes[network.inputs[0]][2:]
        self._ops = {node.op for node in probed.probes.nodes}
        self._shape = " and ".join("x".join(map(str, network.shapes[part.tensor])) for part in probed.parts)

    def read(self) -> FoundTable | None:
        probed = self._probed
        number = self._class_number_column()
        first_score = BOX + (number == BOX)
        if probed.fields <= first_score or not probed.is_score[first_score] or not (boxes := self._boxes(number)):
            return None
        form, unit, strides = boxes
        if number is not None:
            objectness, scores, end = False, (first_score, first_score + 1), BOX + 2
            class_count = self._numbered_classes(number)
            self._evidence.found("Each box comes with one score and its class number.")
        elif self._output in _NUMBERED:
            raise self._contradiction("has no column of class numbers")
        elif self._has_landmarks():
            objectness, scores, end = True, (BOX + 1 + FACE_LANDMARK_FIELDS, probed.fields), probed.fields
            class_count = scores[1] - scores[0]
            self._evidence.found("Between objectness and classes lie ten values of landmarks, which are left out.")
        else:
            end = self._end_of_scores()
            if end - BOX > 1 and np.allclose(probed.wild[:, BOX:end].sum(axis=1), 1, atol=1e-3):
                return None  # a softmax, in which one of the classes is the background
            objectness = self._has_objectness(end - BOX, form)
            scores, class_count = (BOX + objectness, end), end - BOX - objectness
        box_columns, score_columns = probed.columns(0, BOX), probed.columns(*scores)
        if box_columns is None or score_columns is None:
            return None
        prototypes, keypoint_shape = self._extras(end) if end < probed.fields else (None, None)
        table = BoxTable(
            boxes=box_columns,
            form=form,
            strides=strides,
            unit=unit,
            objectness=probed.columns(BOX, BOX + 1) if objectness else None,
            scores=score_columns,
            class_numbers=None if number is None else probed.columns(number, number + 1),
            extras=probed.columns(end, probed.fields) if prototypes or keypoint_shape else None,
        )
        return FoundTable(table, class_count, probed, prototypes, keypoint_shape)

    def _ask(self, found: str, lines: str) -> Unsettled:
        return Unsettled(
            f"{self._settings.path} may be a detector, but its output ({self._shape}) {found}. Set {lines}. "
            'If it is no detector, set task = "features".'
        )

    def _contradiction(self, found: str) -> ModelError:
        return ModelError(
            f'output is "{self._output}", but the output of {self._settings.path} ({self._shape}) {found}. '
            "Remove output, or correct it."
        )

    def _class_number_column(self) -> int | None:
        probed = self._probed
        for column in (BOX + 1, BOX):
            if column >= probed.fields or probed.fields < BOX + 2 or not probed.is_whole[column]:
                continue
            # Ones are a score that the exporter had no use for, and zeros are the number of the only class.
            is_filler = (probed.wild[:, column] == 1).all() and self._output not in _NUMBERED
            if not probed.is_constant[column] or (probed.fields == BOX + 2 and not is_filler):
                return column
        return BOX + 1 if self._output in _NUMBERED and probed.fields == BOX + 2 and not probed.is_score[-1] else None

    def _numbered_classes(self, column: int) -> int:
        if self._output not in (None, *_NUMBERED):
            raise self._contradiction("has a column of class numbers")
        if self._metadata.names:
            return len(self._metadata.names)
        for node in self._probed.probes.nodes:
            if node.op == "ArgMax":
                return int(self._network.shapes[node.inputs[0]][node.get("axis", 0)])
        if self._settings.label_count:
            return self._settings.label_count
        if self._probed.is_constant[column]:
            return int(self._probed.wild[:, column].max()) + 1
        raise self._ask("has class numbers, and nothing tells how many classes there are", "labels to a file of names")

    def _boxes(
        self, number: int | None
    ) -> tuple[Literal["centres", "corners", "offsets"], tuple[float, float], tuple[int, ...]] | None:
        probed, size = self._probed, (self._height, self._width)
        geometry = box_geometry.from_grid(probed.calm[:, :BOX], *size)
        if geometry and geometry.form == "foreign":
            return None
        if geometry and geometry.form == "centres" and self._output in _CORNERS:
            raise self._contradiction("has centres and sizes")
        if geometry and geometry.form == "corners" and self._output == "centres":
            raise self._contradiction("has corners")
        if geometry is None:
            strides = self._strides()
            untouched = not probed.calm[:, :BOX].any() and np.abs(probed.wild[:, :BOX]).max() <= WILD_LOGIT
            if not (strides and untouched):
                geometry = self._geometry_without_a_grid(number)
            if geometry is None:
                return self._offsets(strides) if strides and number is None and probed.fields > BOX + 1 else None
        else:
            self._evidence.found(
                f"Its boxes follow a grid, as {'corners' if geometry.form == 'corners' else 'centres and sizes'} "
                f"{'in pixels' if geometry.in_pixels else 'from 0 to 1'}."
            )
        unit = (1, 1) if geometry.in_pixels else (self._width, self._height)
        return "corners" if geometry.form == "corners" else "centres", unit, ()

    def _geometry_without_a_grid(self, number: int | None) -> box_geometry.Geometry | None:
        probed, told = self._probed, self._output
        boxes = probed.natural[:, :BOX]
        geometry = box_geometry.from_values(boxes, self._height, self._width)
        shares = box_geometry.are_shares(boxes) and box_geometry.are_shares(probed.wild[:, :BOX])
        if told and (geometry or told != "yolox"):
            if not (geometry or shares or told in _CORNERS or boxes.max() > WILD_LOGIT):
                return None
            return box_geometry.Geometry("corners" if told in _CORNERS else "centres", not shares)
        if geometry and (geometry.form == "centres" or number is not None):
            said = "corners" if geometry.form == "corners" else "centres and sizes"
            self._evidence.assume(f"Its boxes follow no grid. By their values on noise they are {said} in pixels.")
            return geometry
        apart = probed.rows >= probed.fields and not probed.sources_of(0) & probed.sources_of(probed.fields - 1)
        if geometry or (shares and apart and not self._strides()):
            lines = (
                'output = "corners" or output = "centres"'
                if number is not None
                else 'output = "corners_scores" for corners; for centres, output = "yolov8", or output = "yolov5" '
                "if an objectness follows them"
            )
            raise self._ask("has boxes that follow no grid, so they may be corners, or centres and sizes", lines)
        return None

    def _strides(self) -> tuple[int, ...]:
        """Of the levels in the order of their rows, if there is one row for each cell."""
        first_rows: dict[tuple[int, ...], int] = {}
        for name, (rows, _) in self._probed.reach.items():
            sides = self._network.shapes[name][2:]
            first_rows[sides] = min(first_rows.get(sides, rows[0]), rows[0])
        levels = sorted(first_rows, key=first_rows.__getitem__)
        if any(len(sides) != 2 for sides in levels) or sum(map(math.prod, levels)) != self._probed.rows:
            return ()
        strides = tuple(round(self._height / height) for height, _ in levels)
        grids = [(-(-self._height // stride), -(-self._width // stride)) for stride in strides if stride]
        return strides if grids == levels else ()

    def _offsets(
        self, strides: tuple[int, ...]
    ) -> tuple[Literal["offsets"], tuple[float, float], tuple[int, ...]] | None:
        probed = self._probed
        if probed.is_score[:BOX].all() and not probed.is_constant[:BOX].all():
            return None  # a map of scores
        has_its_layers = (
            len({frozenset(probed.sources_of(column)) for column in (0, BOX, BOX + 1)} - {frozenset()}) == 3
        )
        if self._output not in (None, "yolox"):
            raise self._contradiction("has boxes that are not decoded")
        if not (self._output or has_its_layers):
            raise self._ask(
                "has a row for each cell, with boxes that are not decoded",
                'output = "yolox" if they are YOLOX\'s: an offset from the cell and the logarithm of the size',
            )
        self._evidence.found(f"Its boxes are YOLOX's offsets from cells at strides {', '.join(map(str, strides))}.")
        return "offsets", (1, 1), strides

    def _has_landmarks(self) -> bool:
        scores = self._probed.is_score[BOX + 1 :]
        has_the_form = len(scores) > FACE_LANDMARK_FIELDS and scores[FACE_LANDMARK_FIELDS:].all()
        if self._output == "yolov5_face" and not has_the_form:
            raise self._contradiction("has no class scores after ten values of landmarks")
        return bool(has_the_form and (self._output == "yolov5_face" or not scores[:FACE_LANDMARK_FIELDS].any()))

    def _end_of_scores(self) -> int:
        probed, metadata = self._probed, self._metadata
        end = BOX + int(np.argmin(np.append(probed.is_score[BOX:], False)))
        if metadata.keypoint_shape:  # points from 0 to 1 would pass for scores
            end = max(min(end, probed.fields - math.prod(metadata.keypoint_shape)), BOX + 1)
        is_fixed = probed.is_constant & ~probed.is_whole
        return end - 1 if end - BOX > 1 and is_fixed[end - 1] and not is_fixed[BOX:end].all() else end

    def _has_objectness(self, score_count: int, form: str) -> bool:
        probed, names = self._probed, self._metadata.names
        if self._output:
            if score_count == 1 and self._output in _WITH_OBJECTNESS:
                raise self._contradiction("has one column of scores, and so no objectness")
            return self._output in _WITH_OBJECTNESS
        if score_count == 1 or form == "offsets":
            return form == "offsets"
        if len(probed.parts) > 1:
            return probed.columns(BOX, BOX + score_count) is None
        if names:
            verdict, reason = len(names) == score_count - 1, f"the metadata names {len(names)} classes"
        else:
            verdict, reason = self._objectness_by_structure(score_count)
        if not reason:
            self._evidence.assume(
                f"Its first score is {'an objectness' if verdict else 'a class'}. If not, set output."
            )
        else:
            self._evidence.found(f"Its first score is {'an objectness' if verdict else 'a class'}: {reason}.")
        return verdict

    def _objectness_by_structure(self, score_count: int) -> tuple[bool, str]:
        """With the reason, unless it is only the custom."""
        probed, label_count = self._probed, self._settings.label_count
        of_boxes, of_first, of_second = (probed.sources_of(column) for column in (0, BOX, BOX + 1))
        if of_first != of_second:
            return True, "it comes from other layers than the rest"
        if "Softmax" in self._ops and not of_boxes & of_first:
            return False, "heads that give their boxes as distributions have no objectness"
        # Classes are trained only on objects where there is an objectness, so some class is likely even on noise.
        first = np.median(probed.natural[:, BOX])
        best_other = np.median(probed.natural[:, BOX + 1 : BOX + score_count].max(axis=1))
        if first < 0.01 and best_other > 0.1:
            return True, "it alone is low where there is no object"
        if label_count in (score_count - 1, score_count):
            return label_count < score_count, f"labels has {label_count} names"
        if of_boxes and not of_boxes & of_first and max(first, best_other) < 0.01:
            return False, "all scores come from the same layers, and all are low where there is no object"
        cells = sum(math.prod(self._network.shapes[name][2:]) for name in of_first)
        if of_boxes == of_first and probed.rows >= 2 * cells > 0:
            return True, ""  # several anchors a cell, as in YOLOv3 to YOLOv7
        if probed.parts[0].transposed:
            return False, ""
        raise self._ask(
            f"has {score_count} columns of scores, and nothing tells whether the first is an objectness",
            f'output = "yolov5" for an objectness and {score_count - 1} classes, or output = "yolov8" for '
            f"{score_count} classes",
        )

    def _extras(self, start: int) -> tuple[str | None, tuple[int, int] | None]:
        probed, network, count = self._probed, self._network, self._probed.fields - start
        if probed.columns(start, probed.fields):
            for name in network.outputs:
                shape = network.shapes.get(name, ())
                if len(shape) == 4 and shape[:2] == (1, count) and shape[2] * self._width == shape[3] * self._height:
                    self._evidence.found(f"The last {count} columns mix the prototypes in {name} into masks.")
                    return name, None
            stated = self._metadata.keypoint_shape
            follows_grid = np.ptp(probed.calm[:, start:], axis=0) > 0
            triples = count % 3 == 0 and probed.is_score[start + 2 :: 3].all() and follows_grid[::3].all()
            points = stated if stated and math.prod(stated) == count else (count // 3, 3) if triples else None
            if points and follows_grid[:2].all():
                self._evidence.found(f"The last {count} columns are {points[0]} key points.")
                return None, points
        if not (self._output or self._settings.task == "detect"):
            raise self._ask(
                f"ends in {count} column{'s' * (count > 1)} that pass no sigmoid, such as an angle",
                'output = "yolov8", or "yolov5" where there is an objectness, to leave them out',
            )
        self._evidence.found(f"The last {count} columns are no scores, and are left out.")
        return None, None
