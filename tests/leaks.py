"""Finding leaks of Python's memory."""

import gc
import sys
import tracemalloc


def grows_by_less(nbytes, work):
    """Whether some repetition keeps less than that. A leak shows in each; a cache that fills, or a table
    that is rebuilt, only in some."""

    def traced_after():
        work()
        gc.collect()
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # They hold attribute names.
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = traced_after()
        for _ in range(6):
            if (after := traced_after()) - before < nbytes:
                return True
            before = after
        return False
    finally:
        tracemalloc.stop()
