"""The one bounded cache."""

from collections import OrderedDict
from typing import TypeVar

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


class Cache(OrderedDict[_Key, _Item]):
    """A dict that drops its oldest entry when it is full. Reading costs what a dict's does."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def keep(self, key: _Key, item: _Item) -> _Item:
        self[key] = item
        if len(self) > self.capacity:
            self.popitem(last=False)
        return item
