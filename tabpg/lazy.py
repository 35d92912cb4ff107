"""`cached_property` without the lock that Python 3.11's shares among all instances.

That lock makes threads wait for one another's solves, and hangs a child that is forked meanwhile.
Results do much of their work in such properties, so a lack of memory is refused here too.
"""

import functools
from typing import TYPE_CHECKING, Any

from tabpg.limits import out_of_memory

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            try:
                return vars(instance).setdefault(self.attrname, self.func(instance))
            except MemoryError as cause:
                raise out_of_memory() from cause
