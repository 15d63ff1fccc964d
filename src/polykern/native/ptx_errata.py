"""Instructions that NVIDIA's assembler (CUDA 13.0, for one) translates wrongly, and what to write instead.

LLVM forms them late and from many things, so they are replaced in its text.
"""

import re

_OPERANDS = r"\s+(?P<result>%\w+), (?P<value>%\w+)"
_REPLACEMENTS = {
    # They are done in 32 bits, and a following conversion forgets that -32768 wraps.
    rf"\b(?P<op>neg|abs)\.s16{_OPERANDS};": (
        r"{ .reg .b32 wide; cvt.s32.s16 wide, \g<value>; \g<op>.s32 wide, wide; "
        r"cvt.u16.u32 \g<result>, wide; }"
    ),
    # It can become a multiplication by -2**31.
    rf"\bshl\.b64{_OPERANDS}, 31;": (
        r"{ .reg .b32 low, high; mov.b64 {low, high}, \g<value>; shf.l.wrap.b32 high, low, high, 31; "
        r"shl.b32 low, low, 31; mov.b64 \g<result>, {low, high}; }"
    ),
}


def avoided(ptx: str) -> str:
    for pattern, replacement in _REPLACEMENTS.items():
        ptx = re.sub(pattern, replacement, ptx)
    return ptx
