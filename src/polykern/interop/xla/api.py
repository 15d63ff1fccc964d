"""The part of XLA's `xla/ffi/api/c_api.h` that a handler needs. A structure may have more fields behind."""

from __future__ import annotations

from ctypes import CFUNCTYPE, Structure, c_char_p, c_int32, c_int64, c_uint32, c_void_p

MAJOR_VERSION = 0
METADATA_EXTENSION = 1
INVALID_ARGUMENT = 3

Function = CFUNCTYPE(c_void_p, c_void_p)
"""Each function of the API takes a structure, and gives an error or null."""

_HEAD = ("struct_size", c_int64), ("extension_start", c_void_p)


class Version(Structure):
    _fields_ = (*_HEAD, ("major_version", c_int32), ("minor_version", c_int32))


class Api(Structure):
    _fields_ = (
        *_HEAD,
        ("api_version", Version),
        ("internal_api", c_void_p),
        ("XLA_FFI_Error_Create", c_void_p),
        ("_others", c_void_p * 3),
        ("XLA_FFI_Stream_Get", c_void_p),
    )


class Buffer(Structure):
    _fields_ = (*_HEAD, ("dtype", c_int32), ("data", c_void_p))


class Scalar(Structure):
    _fields_ = ("dtype", c_int32), ("value", c_void_p)


class Arguments(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("args", c_void_p))


class Results(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("rets", c_void_p))


class Attributes(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("names", c_void_p), ("attrs", c_void_p))


class CallFrame(Structure):
    _fields_ = (
        *_HEAD,
        ("api", c_void_p),
        ("ctx", c_void_p),
        ("stage", c_int32),
        ("args", Arguments),
        ("rets", Results),
        ("attrs", Attributes),
    )


class ErrorRequest(Structure):
    _fields_ = (*_HEAD, ("message", c_char_p), ("errc", c_int32))


class StreamRequest(Structure):
    _fields_ = (*_HEAD, ("ctx", c_void_p), ("stream", c_void_p))


class Extension(Structure):
    _fields_ = ("struct_size", c_int64), ("type", c_int32), ("next", c_void_p)


class MetadataExtension(Structure):
    _fields_ = ("extension_base", Extension), ("metadata", c_void_p)


class Metadata(Structure):
    _fields_ = ("struct_size", c_int64), ("api_version", Version), ("traits", c_uint32)
