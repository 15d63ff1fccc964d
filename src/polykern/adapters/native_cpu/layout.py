"""The memory that the submit function, the pool and Python share."""

from ctypes import Structure, c_char, c_double, c_int32, c_int64, c_void_p, py_object

LINE = 128
"""Bytes between data that different threads write: processors fetch cache lines in pairs."""

OUT_OF_MEMORY = 1
"""The status of a launch for which a thread could get no scratch memory."""

STOPPED = 2
"""The status of a launch on the thread that `Process.stopped_thread` names."""


class Process(Structure):
    """What all launches have in common. Only a thread that holds the GIL writes it, `scratch` aside."""

    _fields_ = (
        ("threads", c_int64),  # the launching thread included; 0 until the pool has started
        ("pool", c_void_p),  # null while there are no workers
        ("share", c_void_p),  # the pool's two entry points
        ("finish", c_void_p),
        ("start_pool", py_object),  # a callable that fills in the fields above
        ("main_thread", c_int64),  # the only one that runs signal handlers
        ("stopped_thread", c_int64),  # one whose launches must end early, or 0
        ("long_ns", c_double),  # the time of all long launches so far
        ("last_long_launch", c_int64),  # when the last of them ended
        ("scratch", c_void_p),  # a spare block, which a launch takes and puts back
    )


class Program(Structure):
    """The state of a `Submitter`: a loaded kernel, and what its launches have shown."""

    _fields_ = (
        ("process", c_void_p),
        ("count_units", c_void_p),
        ("entry", c_void_p),
        ("scratch_bytes", c_int64),
        ("has_loops", c_int64),
        ("unit_ns", c_double),  # the time of one unit, when it was last measured
        ("was_shared", c_int64),  # whether the pool had a part in the last launch
        ("streak", c_int64),  # short launches in a row
        ("is_detached", c_int64),  # its callers do not hold the GIL
    )


class Launch(Structure):
    """A launch in progress, on its thread's stack. It is also the context of the units that thread runs."""

    _fields_ = (
        ("poll", c_void_p),
        ("scratch", c_void_p),
        ("program", c_void_p),
        ("words", c_void_p),
        ("units", c_int64),
        ("next", c_int64),  # the first unit that the launching thread has not taken for itself
        ("unit_ns", c_double),
        ("pool", c_void_p),  # set once the units from `next` on are the pool's
        ("thread_state", c_void_p),  # set once the GIL is released
        ("signals_due", c_int64),  # when to run signal handlers next
        ("status", c_int32),
    )


class Worker(Structure):
    """The context of the units that a thread of the pool runs."""

    _fields_ = (("poll", c_void_p), ("scratch", c_void_p), ("pool", c_void_p))


class Slot(Structure):
    """One thread's place in the pool. The first slot is for whichever thread is launching."""

    _fields_ = (
        ("range", c_int64),  # the steps that nobody has taken: the first, and in the high half the end
        ("ticket", c_int64),  # changes with each job; its low half is the number of threads in that job
        ("after_range", c_char * (LINE - 16)),
        ("finished", c_int64),  # the steps that this thread has ever finished
        ("after_finished", c_char * (LINE - 8)),
        ("asleep", c_int64),
        ("index", c_int64),
        ("pool", c_void_p),
        ("after_asleep", c_char * (LINE - 24)),
        ("mutex", c_char * LINE),  # room for any system's pthread_mutex_t and pthread_cond_t
        ("condition", c_char * LINE),
    )


class Pool(Structure):
    """The job in progress. The slots follow it."""

    _fields_ = (
        ("entry", c_void_p),
        ("words", c_void_p),
        ("first", c_int64),  # step `s` starts at unit `first + s * step`
        ("step", c_int64),  # 1, unless there are too many units to count in half a word
        ("units", c_int64),
        ("scratch_bytes", c_int64),
        ("least", c_int64),  # a thread takes `remaining >> shift` steps at a time, within these bounds
        ("most", c_int64),
        ("shift", c_int64),
        ("stop", c_int64),
        ("out_of_memory", c_int64),
        ("after_job", c_char * (LINE - 88)),
        ("busy", c_int64),  # a launch owns the pool, and with it the fields below
        ("threads", c_int64),
        ("ticket", c_int64),
        ("issued", c_int64),  # the steps of all jobs so far; the slots' `finished` add up to it when idle
        ("launcher_ns", c_int64),  # the time that the launching thread has spent in this job's units
        ("after_owner", c_char * (LINE - 40)),
    )
