"""Fine-tunes open language models, and runs the results.

run = graft.train("HuggingFaceTB/SmolLM2-135M-Instruct", rows, "tuned")
print(run.load().generate("Hello"))
"""

from graft._data import Data
from graft._errors import Error, GraftWarning, InputError
from graft._gguf import GgufTensor, GgufView
from graft._keywords import ModelOptions, TrainOptions
from graft._model import Completion, Evaluation, Export, Message, Model
from graft._native import version as __version__
from graft._train import Run, Step, train

__all__ = [
    "Completion",
    "Data",
    "Error",
    "Evaluation",
    "Export",
    "GgufTensor",
    "GgufView",
    "GraftWarning",
    "InputError",
    "Message",
    "Model",
    "ModelOptions",
    "Run",
    "Step",
    "TrainOptions",
    "__version__",
    "train",
]
