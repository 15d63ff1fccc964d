"""The ways in which people write indices and their guards."""

# Whether index {k} is inside extent {n}, as people write it; then the same with a slip.
INSIDE = (
    "0 <= {k} < {n}",
    "{k} >= 0 and {k} < {n}",
    "{k} < {n} and {k} > -1",
    "{n} > {k} >= 0",
    "0 <= {k} <= {n} - 1",
    "not ({k} < 0 or {k} >= {n})",
    "({k} >= 0) & ({k} < {n})",
    "not {k} < 0 and not {n} <= {k}",
    "inside({k}, {n})",
    "not outside({k}, {n})",
    "0 <= {k} <= {n} and {k} != {n}",
    "-1 <= {k} < {n} and {k} != -1",
    "{k} >= 0 and {n} - int({k}) > 0",
    "min(int({k}), {n} - 1 - int({k})) >= 0",
    "max(min(int({k}), {n} - 1), 0) == {k}",
    "np.uint64(np.int64({k})) < {n}",
    "{k} >= 0 and int({k}) // {n} == 0",
)
NEARLY_INSIDE = (
    "0 <= {k} <= {n}",
    "-1 <= {k} < {n}",
    "{k} < {n}",
    "{k} >= 0",
    "{k} >= 0 or {k} < {n}",
    "not ({k} < 0 or {k} > {n})",
    "not ({k} < 0 and {k} >= {n})",
    "{k} >= 0 and {k} != {n}",
    "{k} != -1 and {k} < {n}",
    "inside({k}, {n} + 1)",
    "abs(int({k})) < {n}",
    "0 <= {k} < n",
    "0 <= int({k}) // 2 <= {n} // 2",
    "0 <= np.int8(np.int64({k})) < {n}",
)
# Any integer {k}, brought inside extent {n}.
CONFINED = (
    "{k} % {n}",
    "min(max({k}, 0), {n} - 1)",
    "max(0, min({n} - 1, {k}))",
    "({k} + {n}) % {n}",
    "{n} - 1 - {k} % {n}",
    "({k} if inside({k}, {n}) else 0)",
    "min(abs({k}), {n} - 1)",
    "({k} & 1023) % {n}",
    "{k} & {n} - 1",
    "clamp({k}, {n})",
    "({k} % {n}) // 2",
)
# The same for a {k} that is near the extent, or else left to its check.
AT_EDGES = (
    "({k} - {n} if {k} >= {n} else {k} + {n} if {k} < 0 else {k}) % len(idx)",
    "({k} if {k} < {n} else {n} - 1) if {k} > 0 else 0",
    "(0 if {k} == {n} else abs({k}))",
    "({n} - 1 if {k} == -1 else max({k}, 0))",
    "(-{k} if {k} < 0 else {k})",
    "min(max(np.int32({k}), 0), {n})",
    "max({k}, 0)",
    "({k} + {n}) % {n}",
)
NEARLY_CONFINED = (
    "{k} % ({n} + 1)",
    "min(max({k}, 0), {n})",
    "min({k}, {n} - 1)",
    "max({k}, 0)",
    "{n} - {k} % {n}",
    "{k} & {n}",
    "{k} % -{n} + {n}",
    "abs({k})",
    "{k} % n",
)
# In bounds or not, as the launch decides. An array has room for them until it is cut short.
AFFINE = (
    *("i", "i + 1", "n - 1 - i", "2 * i", "2 * i + 1", "i // 2", "i + a", "a", "i % 3", "i >> 1", "i & ~1"),
    *("i ^ 1", "n - i", "(i + 1) % n", "(i - 1) % n", "(i + a) % n", "max(i - 1, 0)", "abs(i - a)", "n", "0"),
    *(
        "i + n",
        "(i + a) // 3",
        "(n - i) // 2",
        "i * a // 3",
        "i // (a + 1)",
        "i | 3",
        "i - i % 4",
        "min(i, a)",
    ),
)
# {d} is a divisor, {c} a condition, and {big} a number that may be large.
FORMULAS = (
    *("({} + {})", "({} - {})", "({} + {})", "({} - {})", "({} * {d})", "({} // {d})", "({} % {d})", "(-{})"),
    *(
        "min({}, {})",
        "max({}, {})",
        "abs({})",
        "({} if {c} else {})",
        "({} >> 1)",
        "({} >> (a & 3))",
        "({} & {})",
    ),
    *("({} + min(max(big, -9), 9))", "int(np.int64({}) * 2**62 >> 62)", "({} - {} // {d} * 2)"),
    *("({} & 7)", "({} | 3)", "({} ^ {})", "({} << 1)", "(~{})", "({} * {} // n)", "({} if {} < {} else {})"),
    *(
        "int(np.int8(np.int64({})))",
        "int(np.uint8(np.int64({})))",
        "int(np.int32({}) + np.int32(3))",
        "({} or {})",
    ),
    *(
        "({} + {big} - {big})",
        "(({} + {big}) % n)",
        "({} * 2**30 // 2**30)",
        "int(np.uint32(np.int64({})) % 50)",
    ),
)
DIVISORS = ("2", "n", "3", "(a or 1)", "(b or 1)", "-3", "4", "(i + 1)", "(abs(b) + 1)")
LIBRARY = {
    "TABLE": "TABLE = np.arange(-40, 90, 7, dtype=np.int16)\nTABLE.flags.writeable = False\n",
    "inside": "def inside(k, n):\n    return 0 <= k < n\n",
    "outside": "def outside(k, n):\n    if k < 0:\n        return True\n    return k >= n\n",
    "clamp": "def clamp(k, n):\n    if k >= n:\n        return n - 1\n    return 0 if k < 0 else k\n",
}
