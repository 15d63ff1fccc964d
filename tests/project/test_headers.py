"""The check of binding tables finds each kind of mistake."""

from ctypes import CFUNCTYPE, POINTER, Structure, c_char, c_float, c_int, c_size_t, c_void_p

import pytest
from headers import Headers

HEADERS = Headers("""
#include <stddef.h>
typedef struct opaque* handle;
typedef struct { int kind; handle next; char name[12]; } record;
enum { FIRST = 5, SECOND };
int right(handle, size_t*, float, const record*, void (*)(int, void*));
int narrow(size_t), floating(float), few(int, int), pointee(size_t*), callback(void (*)(int)), old_v2(int);
void* result(void);
#define old old_v2
""")


def structure(*fields):
    return type("Record", (Structure,), {"_fields_": fields})


RECORD = structure(("kind", c_int), ("next", c_void_p), ("name", c_char * 12))


def test_a_right_table_passes():
    right = CFUNCTYPE(
        c_int, c_void_p, POINTER(c_size_t), c_float, POINTER(RECORD), CFUNCTYPE(None, c_int, c_void_p)
    )
    assert not HEADERS.differences({"right": right}, {"SECOND": 6}, {"record": RECORD})


def test_each_mistake_is_named():
    functions = {
        "narrow": (c_int, c_int),
        "floating": (c_int, c_int),
        "few": (c_int, c_int),
        "pointee": (c_int, POINTER(c_int)),
        "callback": (c_int, CFUNCTYPE(None, c_size_t)),
        "result": (c_int,),
    }
    short = structure(("kind", c_int), ("next", c_int))
    found = HEADERS.differences(functions, {"SECOND": 5}, {"record": short})
    assert [text.split()[0] for text in found] == [*functions, "SECOND", "record", "record.next"]


@pytest.mark.parametrize(("symbol", "message"), [("old", "a macro renames old"), ("absent", "absent")])
def test_a_symbol_must_be_declared_by_that_name(symbol, message):
    with pytest.raises(AssertionError, match=message):
        HEADERS.differences({symbol: (c_int, c_int)})
