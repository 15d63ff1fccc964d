"""Real pdb sessions, each in a process of its own."""

import re
import subprocess
import sys
import textwrap

import pytest

HEADER = """\
import numpy as np
import polykern as pk
queue = pk.device("python").default_queue
"""

HELPERS = """
    SCALE = 3

    def scaled(value):
        result = value * SCALE
        return result

    @pk.kernel
    def kernel(x, out):
        i = pk.global_id(0)
        total = 0
        if i == 2:
            STOP
        for j in range(i):
            total += x[j]
        out[i] = scaled(total)
        done = True

    out = np.zeros(4)
    kernel.launch(4, np.float32([1, 2, 3, 4]), out, queue=queue)
    print("result", out)
"""

BARRIERS = """
    @pk.kernel
    def kernel(out):
        tile = pk.local_array(4, np.int32)
        lane = pk.local_id(0)
        if pk.global_id(0) == 5:
            STOP
        tile[lane] = 10 + lane
        pk.barrier()
        mirrored = tile[3 - lane]
        total = pk.group_sum(mirrored)
        out[pk.global_id(0)] = total + mirrored

    out = np.zeros(8, int)
    kernel.launch(8, out, local_size=4, queue=queue)
    print("result", out)
"""


class Session:
    """`answers[n]` is what pdb said to command n; `stops` are the functions and lines where it stopped."""

    def __init__(self, folder, source, *commands, stop="breakpoint()", under_pdb=False):
        script = folder / "script.py"
        lines = (HEADER + textwrap.dedent(source).replace("STOP", stop)).splitlines()
        script.write_text("\n".join(lines) + "\n")

        def numbered(command):
            return re.sub("<(.*)>", lambda m: str(1 + [s.strip() for s in lines].index(m[1])), command)

        done = subprocess.run(
            [sys.executable, *["-m", "pdb"] * under_pdb, script],
            input="".join(f"{numbered(command)}\n" for command in commands),
            capture_output=True,
            text=True,
            timeout=60,
        )
        self.output, self.errors = done.stdout, done.stderr
        self.answers = [answer.strip() for answer in done.stdout.split("(Pdb) ")[1:]]
        places = re.findall(r"^(?:\(Pdb\) )?> (.*)\((\d+)\)([\w<>]+)\(\)", done.stdout, re.MULTILINE)
        stops = [
            (name, lines[int(n) - 1].strip() if file == str(script) else file) for file, n, name in places
        ]
        self.stops = [each for each in stops if each[1] != stop]


TO_NEXT_LINE = ["next"] * (sys.version_info >= (3, 13))  # From then on, pdb stops on the breakpoint's line.


def test_next_visits_each_line_and_no_other(tmp_path):
    session = Session(tmp_path, HELPERS, *TO_NEXT_LINE, *["next"] * 6, "continue")
    loop = ["for j in range(i):", "total += x[j]"]
    assert [line for _, line in session.stops] == [
        *loop,
        *loop,
        loop[0],
        "out[i] = scaled(total)",
        "done = True",
    ]
    assert "result [ 0.  3.  9. 18.]" in session.output and not session.errors


def test_step_enters_helpers_and_nothing_else(tmp_path):
    session = Session(tmp_path, HELPERS, *TO_NEXT_LINE, *["step"] * 10, "continue")
    assert session.stops[5:] == [
        ("kernel", "out[i] = scaled(total)"),
        ("scaled", "def scaled(value):"),
        ("scaled", "result = value * SCALE"),
        ("scaled", "return result"),
        ("scaled", "return result"),
        ("kernel", "done = True"),
    ]


def test_the_prompt_sees_the_users_names(tmp_path):
    questions = {
        "p sorted(name for name in locals() if name[0] != '_')": "['i', 'out', 'total', 'x']",
        "p i, x[i], x.shape, len(x), x.dtype": "(2, np.float32(3.0), (4,), 4, dtype('float32'))",
        "p x": "array([1., 2., 3., 4.], dtype=float32)",
        "p out[:2], np.sum(x), x.max()": "(array([0., 3.]), np.float32(10.0), np.float32(4.0))",
        "p pk.global_id(0), pk.global_size()": "(2, (4,))",
        "p scaled(SCALE)": "9",
    }
    assert Session(tmp_path, HELPERS, *questions, "continue").answers[:-1] == list(questions.values())


def test_variables_and_elements_can_be_changed(tmp_path):
    session = Session(tmp_path, HELPERS, "until <out[i] = scaled(total)>", "!total = 100", "!x[0] = 11", "c")
    assert "result [  0.   3. 300.  48.]" in session.output


def test_up_and_down_with_a_conditional_breakpoint(tmp_path):
    commands = [
        "break <return result>, pk.global_id(0) == 3",
        "c",
        "p result",
        "up",
        "p i, total",
        "down",
        "args",
    ]
    session = Session(tmp_path, HELPERS, *commands, "c", stop="pass", under_pdb=True)
    in_helper = ("scaled", "return result")
    assert session.stops[1:4] == [in_helper, ("kernel", "out[i] = scaled(total)"), in_helper]
    assert [session.answers[n] for n in (2, 4)] == ["np.float32(18.0)", "(3, np.float32(6.0))"]


def test_a_variable_shows_the_type_that_its_merge_gave_it(tmp_path):
    commands = ["break <out[i] = scaled(total)>", "c", "p i, total", "clear 1", "c"]
    assert (
        Session(tmp_path, HELPERS, *commands, stop="pass", under_pdb=True).answers[2]
        == "(0, np.float32(0.0))"
    )


def test_next_over_a_barrier_stays_in_the_work_item(tmp_path):
    commands = ["next", "p tile", "next", "p tile", "next", "next", "p lane, mirrored, total, pk.group_id()"]
    session = Session(tmp_path, BARRIERS, *TO_NEXT_LINE, *commands, "continue")
    assert [answer for answer in session.answers if answer[0] != ">"] == [
        "array([10, 11,  0,  0], dtype=int32)",
        "array([10, 11, 12, 13], dtype=int32)",
        "(1, np.int32(12), np.int32(46), (1,))",
        "result [59 58 57 56 59 58 57 56]",
    ]


def test_a_breakpoint_behind_a_barrier_stops_each_work_item(tmp_path):
    commands = ["break <mirrored = tile[3 - lane]>", *["c", "p pk.global_id(0)"] * 8, "c"]
    session = Session(tmp_path, BARRIERS, *commands, stop="pass", under_pdb=True)
    assert session.answers[2:17:2] == list("01234567")


def test_a_breakpoint_that_is_set_midway_stops_work_items_that_already_wait(tmp_path):
    commands = ["break <mirrored = tile[3 - lane]>", *["c", "p pk.global_id(0)"] * 4, "c"]
    assert Session(tmp_path, BARRIERS, *commands).answers[2:9:2] == list("4567")


@pytest.mark.parametrize("wait", ["pass", "pk.barrier()"])
def test_post_mortem(tmp_path, wait):
    source = """
        def fetch(table, row):
            return table[row + 1]

        @pk.kernel
        def kernel(x, out):
            i = pk.global_id(0)
            STOP
            out[i] = fetch(x, i)

        try:
            kernel.launch(4, np.arange(1 << 20)[:4], np.zeros(4), local_size=2, queue=queue)
        except IndexError:
            import gc, pdb
            gc.collect()
            pdb.post_mortem()
    """
    session = Session(tmp_path, source, "p row, table", "up", "p i, out", "c", stop=wait)
    assert session.stops == [("fetch", "return table[row + 1]"), ("kernel", "out[i] = fetch(x, i)")]
    assert session.answers[:3:2] == ["(3, array([0, 1, 2, 3]))", "(3, array([1., 2., 3., 0.]))"]


def test_quitting_ends_the_launch(tmp_path):
    session = Session(tmp_path, BARRIERS, "quit", "y")
    assert "result" not in session.output and "Fatal" not in session.errors


def test_a_launch_from_the_prompt(tmp_path):
    again = "!other = np.zeros(4, int); kernel.launch(4, other, local_size=4, queue=queue); print(other)"
    session = Session(tmp_path, BARRIERS, *TO_NEXT_LINE, again, "next", "p pk.global_id(0)", "c")
    assert [answer for answer in session.answers if answer[0] != ">"] == [
        "[59 58 57 56]",
        "5",
        "result [59 58 57 56 59 58 57 56]",
    ]


@pytest.mark.parametrize("wait", ["pass", "pk.barrier()", "pk.atomic_load(flag, 0)"])
def test_ctrl_c(tmp_path, wait):
    source = f"""
        import os, signal, threading

        @pk.kernel
        def kernel(flag, forever):
            while forever:
                {wait}
            pk.atomic_add(flag, 0, 1)

        flag = np.zeros(1, int)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        kernel.launch(4, flag, False, local_size=2, queue=queue)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            kernel.launch(4, flag, True, local_size=2, queue=queue)
        except KeyboardInterrupt:
            kernel.launch(4, flag, False, local_size=2, queue=queue)
            print(flag)
    """
    session = Session(tmp_path, source)
    assert (session.output, session.errors) == ("[8]\n", "")
