"""Region proposal networks."""

from .dense_rpn import DenseRPN
from .proposal_utils import BatchedProposals
from .static_rpn import StaticRPN, uses_static_sampling

__all__ = ["BatchedProposals", "DenseRPN", "StaticRPN", "uses_static_sampling"]
