import numpy as np

import outboard as ob
from support import ort
from support.table import Refusal, T, node, operator

NAME = "NonMaxSuppression"
BOXES, SCORES = T(2, 30, 4, low=0, high=1), T(2, 3, 30)
operator(
    f"onnx.{NAME}",
    ort.agreement(NAME, BOXES, SCORES, np.int64([2**62]), np.float32([0.2]), np.float32([0.5])),
    ort.agreement(NAME, BOXES, SCORES, np.int64([4]), np.float32([0.1]), center_point_box=1),
    ort.agreement(NAME, BOXES, SCORES),
    Refusal(ob.ShapeError, r"need boxes of \[2, 30, 4\]", node(NAME), T(2, 29, 4), SCORES),
    Refusal(ob.InvalidArgumentError, "iou_threshold", node(NAME), BOXES, SCORES, 3, 1.5),
)
