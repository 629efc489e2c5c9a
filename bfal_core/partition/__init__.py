"""The classes, their members and their names, computed from the log without the features."""

from bfal_core.partition.partition import Partition
from bfal_core.partition.view import Joined

__all__ = ["Joined", "Partition"]
