"""Fine-tunes open language models, and runs the results.

run = graft.train("HuggingFaceTB/SmolLM2-135M-Instruct", rows, "tuned")
print(run.load().generate("Hello"))
"""

from graft._data import Data
from graft._errors import Error, GraftWarning, InputError
from graft._gguf import GgufTensor, GgufView
from graft._keywords import ModelOptions, TrainOptions
from graft._model import Export, Model
from graft._native import version as __version__
from graft._policy import ForwardResult, Policy, Sample, StepResult
from graft._runner import Completion, Evaluation, Message
from graft._train import Run, Step, train

__all__ = [
    "Completion",
    "Data",
    "Error",
    "Evaluation",
    "Export",
    "ForwardResult",
    "GgufTensor",
    "GgufView",
    "GraftWarning",
    "InputError",
    "Message",
    "Model",
    "ModelOptions",
    "Policy",
    "Run",
    "Sample",
    "Step",
    "StepResult",
    "TrainOptions",
    "__version__",
    "train",
]
