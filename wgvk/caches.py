"""The one bounded cache."""

from collections import OrderedDict


class Cache[Key, Item](OrderedDict[Key, Item]):
    """A dict that drops its oldest entry when it is full. Reading costs what a dict's does."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def keep(self, key: Key, item: Item) -> Item:
        self[key] = item
        if len(self) > self.capacity:
            self.popitem(last=False)
        return item
