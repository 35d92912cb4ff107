"""`cached_property` without the lock that Python 3.11's shares among all instances.

That lock makes threads wait for one another's solves, and hangs a child that is forked meanwhile.
"""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
