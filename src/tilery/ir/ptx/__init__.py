"""The intrinsics that are PTX instructions. One row gives the types, the effects and the text of each."""

from tilery.ir.ptx import common, hopper, matrix, tensor_copies
from tilery.ir.ptx.row import Instruction, Operand

__all__ = ["INSTRUCTIONS", "Instruction", "Operand"]

INSTRUCTIONS: dict[str, Instruction] = {**common.ROWS, **matrix.ROWS, **hopper.ROWS, **tensor_copies.ROWS}
