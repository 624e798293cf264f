"""Why a model is refused."""

from collections.abc import Iterable

from hal.base.errors import Error


class ModelError(Error, ValueError):
    """The file is damaged, or the model breaks the rules of ONNX."""


def without_seed(operator: str) -> str:
    return f"{operator} (it draws random numbers: pass a seed to prepare)"


class UnsupportedError(Error, NotImplementedError):
    """The model needs operators or element types that hal lacks. `missing` names each of them."""

    def __init__(self, missing: Iterable[str]) -> None:
        self.missing = tuple(sorted(set(missing)))
        super().__init__(self.missing)

    def __str__(self) -> str:
        return f"hal can't run this ONNX model, which needs: {', '.join(self.missing)}"
