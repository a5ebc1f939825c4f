"""Prints a model's accuracy in ONNX Runtime: score.py MODEL EXAMPLES"""

import sys

import numpy as np
import onnxruntime

model, examples = sys.argv[1], np.load(sys.argv[2])
(scores,) = onnxruntime.InferenceSession(model).run(None, {"x": examples["x"].astype("float32")})
print(f"accuracy {(scores.argmax(1) == examples['label']).mean():.1%}")
