"""The lock under which the runtime opens devices and compiles, so that each happens once."""

import os
import threading

SETUP = threading.RLock()

# A fork waits for it: the child would inherit a half-made device, or LLVM's own lock held for ever.
os.register_at_fork(before=SETUP.acquire, after_in_parent=SETUP.release, after_in_child=SETUP.release)
