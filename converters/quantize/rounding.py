"""Chooses codes so that a layer's outputs, and not its weights, stay close."""

import torch

_BLOCK = 64
DAMPING = 0.3  # A few samples can't pin the Hessian, the inputs' covariance, down.


def round_weights(
    weights: torch.Tensor,
    scales: torch.Tensor,
    hessian: torch.Tensor,
    largest: int,
    smallest: int | None = None,
) -> torch.Tensor:
    """Rounds one input's weights at a time, and lets the inputs still to come make up for the error (GPTQ).

    `weights` is (groups, outputs, inputs), and `hessian` (groups, inputs, inputs). `scales` has one value for each
    output, or for each weight.
    """
    order, spread = _spread(hessian)
    spread = spread.div_(spread.diagonal(dim1=1, dim2=2).clone()[:, :, None]).transpose(1, 2).contiguous()
    steps = scales[:, :, None].expand_as(weights) if scales.ndim == 2 else scales
    pending, steps = (matrix.transpose(1, 2)[:, order].contiguous() for matrix in (weights, steps))
    inverses, codes = torch.where(steps == 0, 0, 1 / steps), torch.empty_like(pending)
    for start in range(0, len(order), _BLOCK):
        end = min(start + _BLOCK, len(order))
        for at in range(start, end):
            here = slice(at, at + 1)  # Rows before it hold their errors by now.
            row, code = pending[:, here], codes[:, here]
            row -= spread[:, here, start:at] @ pending[:, start:at]
            torch.mul(row, inverses[:, here], out=code).round_()
            row.addcmul_(code.clamp_(-largest if smallest is None else smallest, largest), steps[:, here], value=-1)
        pending[:, end:] -= spread[:, end:, start:end] @ pending[:, start:end]
    return codes[:, order.argsort()].transpose(1, 2)


def damped(hessian: torch.Tensor) -> torch.Tensor:
    hessian = hessian.clone()
    energy = hessian.diagonal(dim1=-2, dim2=-1)
    energy += DAMPING * energy.mean(-1, keepdim=True) + 1e-20
    return hessian


def _spread(hessian: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The inputs from the largest down, and in that order the upper Cholesky factor of the inverse."""
    work = damped(hessian)  # Each step frees the last: a wide layer's Hessian takes hundreds of MB.
    order = work.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True, stable=True)
    backwards = order.flip(0)  # One factorization of the reversed matrix gives it.
    work = work[:, backwards[:, None], backwards]
    work = torch.linalg.cholesky(work)
    work = work.flip(1, 2)
    identity = torch.eye(len(order), device=order.device).expand_as(work)
    return order, torch.linalg.solve_triangular(work, identity, upper=True)
