"""Defines what the manifests need to know of a cluster. The controller finds it out."""

from dataclasses import dataclass
from typing import NamedTuple

from mpstrain.contract.resource.status import Allocation
from mpstrain_operator.objects import DRA_VERSIONS, Object


@dataclass(frozen=True)
class GpuAccess:
    """Says how this cluster hands a GPU to a pod."""

    allocation: Allocation
    runtime_class: str | None = None
    dra_version: str = DRA_VERSIONS[0]


class Node(NamedTuple):
    """Says what a node has in all, whether or not it is free now."""

    hostname: str
    allocatable: Object
    has_gpu: bool
