"""What the operators remember of the shapes that they have met, within one bound for them all."""

import weakref
from collections.abc import Hashable
from typing import Any, ClassVar

_MAX_BYTES = 64 << 20
_BYTES_PER_ENTRY = 1000
_BYTES_PER_PART = 200


class Memo(dict[Hashable, Any]):
    """A dict that may forget. All are emptied when they are full, so a hit needs no bookkeeping."""

    _filled: ClassVar[weakref.WeakValueDictionary[int, "Memo"]] = weakref.WeakValueDictionary()
    _nbytes: ClassVar[int] = 0

    def remember(self, key: Hashable, value: Any, parts: int) -> None:
        """Add an entry. Its size follows the number of its `parts`, such as tensors and numbers."""
        if Memo._nbytes > _MAX_BYTES:
            for memo in Memo._filled.values():
                memo.clear()
            Memo._nbytes = 0
        Memo._nbytes += _BYTES_PER_ENTRY + _BYTES_PER_PART * parts
        Memo._filled[id(self)], self[key] = self, value
