import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from graft import _native

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

Array: TypeAlias = "npt.NDArray[np.float32]"


@dataclass(frozen=True)
class GgufTensor:
    # NumPy's order, which is the reverse of GGUF's.
    shape: tuple[int, ...]
    # As the file would store it: "F32", "BF16", "Q4_K".
    type: str


class GgufView(Mapping[str, Array]):
    """A model as the GGUF file that llama.cpp's converter would write for it.

    `view["blk.0.attn_q.weight"]` computes that tensor from the model's own files, in float32.
    """

    def __init__(self, view: _native.GgufView) -> None:
        self._view = view
        facts = json.loads(view.describe())
        self.metadata: dict[str, Any] = facts["metadata"]
        self.tensors: dict[str, GgufTensor] = {
            name: GgufTensor(tuple(reversed(sizes)), kind) for name, sizes, kind in facts["tensors"]
        }
        # The tensors of the model's files that the view leaves out, such as a vision tower's.
        self.unread: list[str] = facts["unread"]

    def rows(self, name: str, start: int, stop: int) -> Array:
        """These rows of a tensor alone, with all its axes but the last taken as one."""
        import numpy as np

        *outer, length = self.tensors[name].shape
        if not 0 <= start <= stop <= math.prod(outer):
            raise IndexError(f"{name} has {math.prod(outer)} rows, and not {start} to {stop}")
        values = np.empty((stop - start, length), np.float32)
        self._view.read(name, start, values)
        return values

    def __getitem__(self, name: str) -> Array:
        shape = self.tensors[name].shape
        return self.rows(name, 0, math.prod(shape[:-1])).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)
