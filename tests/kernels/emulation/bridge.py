"""Runs the functions of calls.h in another process, on this process's memory. call_server.cpp is the other end.

Every pointer in a call is shifted into addresses that the server does not use, so its first touch of a chunk faults.
This process then copies the chunk into a shared file, the mirror, and the server maps it. When the call returns, the
bytes that it changed are copied back. So the bridge needs no sizes, and knows only the types that the header declares.

Arguments and results are integers or pointers. An argument may point to one struct that has pointers of its own.
Deeper ones are followed only for a Stack.
"""

import ctypes
import os
import struct
import subprocess
from functools import partial

import numpy as np

from lorakeet.kernels.cpu import calls
from lorakeet.kernels.cpu.calls import ffi
from lorakeet.link.shared_memory import create_memory_file

# As in call_server.cpp.
CHUNK = 1 << 17
MOST_ARGUMENTS = 8
REQUEST = struct.Struct(f"64s{MOST_ARGUMENTS}Q")
MESSAGE = struct.Struct("QQ")
RETURNED = 0

# Linux puts a process's memory near 0, 0x55… and 0x7f…. The shift takes those to 0x30…, 0x05… and 0x2f….
ADDRESS_SPACE = 1 << 47
SHIFT = 0x3000_0000_0000


class BridgedLibrary:
    """Stands in for the library that `command` serves. Its functions are C callbacks, so they can be recorded too."""

    def __init__(self, command):
        self._local_library = calls.open_build("portable")
        self.replay = self._local_library.replay  # It only calls what was recorded.
        self._memory = os.open("/proc/self/mem", os.O_RDONLY)  # A bad address is an error here, and not a crash.
        self._mirror = create_memory_file("mirror")
        os.ftruncate(self._mirror, ADDRESS_SPACE)
        self._server = subprocess.Popen(
            [*command, str(self._mirror)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._mirror],
            bufsize=0,
        )
        self.failure = None

    def __getattr__(self, name):
        signature = ffi.typeof(getattr(self._local_library, name))
        function = ffi.callback(signature, partial(self._call, name, signature), onerror=self._note_failure)
        setattr(self, name, function)
        return function

    def close(self):
        """Ends the server, and raises the error of any call that failed, which a callback cannot do."""
        self._server.kill()
        self._server.communicate()
        os.close(self._memory)
        os.close(self._mirror)
        if self.failure:
            raise self.failure

    def _note_failure(self, _kind, error, _traceback):
        self.failure = self.failure or error

    def _call(self, name, signature, *arguments):
        if self.failure:
            raise self.failure
        kept = []  # what the copies point to
        copies = [_with_shifted_fields(argument, kept) for argument in arguments]
        words = [_word(copy) for copy in copies]
        words += [0] * (MOST_ARGUMENTS - len(words))
        self._server.stdin.write(REQUEST.pack(name.encode(), *words))

        originals = {}  # of the chunks that the call has touched, by their address in the server
        kind, value = self._receive(name)
        while kind != RETURNED:
            self._lend_chunk(name, value, originals)
            kind, value = self._receive(name)
        for start, original in originals.items():
            self._copy_changes_back(start, original)

        if signature.result.kind == "void":
            return None
        return ffi.cast(signature.result, value)

    def _receive(self, name):
        message = self._server.stdout.read(MESSAGE.size)
        if not message:
            raise RuntimeError(f"the server ended with status {self._server.wait()} in {name}")
        return MESSAGE.unpack(message)

    def _lend_chunk(self, name, address, originals):
        if not self._read(address, 1):
            raise RuntimeError(f"{name} touched {address:#x}, where there is no memory")
        start = address - address % CHUNK
        if start not in originals:  # Several threads may fault on one chunk.
            originals[start] = self._read_chunk(start)
            os.pwrite(self._mirror, originals[start], start)
        self._server.stdin.write(b"!")

    def _read_chunk(self, start):
        whole = self._read(start, CHUNK)
        if len(whole) == CHUNK:
            return whole
        page_size = os.sysconf("SC_PAGE_SIZE")
        pages = [self._read(page, page_size) for page in range(start, start + CHUNK, page_size)]
        return b"".join(page or bytes(page_size) for page in pages)

    def _read(self, address, size):
        """Takes an address in the server, and reads as far as this process has memory there."""
        try:
            return os.pread(self._memory, size, _unshifted(address))
        except OSError:
            return b""

    def _copy_changes_back(self, start, original):
        """The chunk's other bytes may be Python's own, and may have changed meanwhile."""
        final = os.pread(self._mirror, CHUNK, start)
        if final == original:
            return
        final_bytes = np.frombuffer(final, np.uint8)
        changed = np.flatnonzero(final_bytes != np.frombuffer(original, np.uint8))
        own_bytes = np.ctypeslib.as_array((ctypes.c_uint8 * CHUNK).from_address(_unshifted(start)))
        own_bytes[changed] = final_bytes[changed]


def _shifted(pointer):
    if pointer == ffi.NULL:
        return 0
    return (int(ffi.cast("uintptr_t", pointer)) + SHIFT) % ADDRESS_SPACE


def _unshifted(address):
    return (address - SHIFT) % ADDRESS_SPACE


def _word(argument):
    if isinstance(argument, ffi.CData):
        return _shifted(argument)
    if not isinstance(argument, int):
        raise TypeError(f"the bridge passes integers and pointers, not {argument!r}")
    return argument % 2**64


def _with_shifted_fields(argument, kept):
    """Returns a pointer to a shifted copy of a struct that holds pointers, and any other argument as it is."""
    if not isinstance(argument, ffi.CData):
        return argument
    offsets = _pointer_offsets(ffi.typeof(argument).item)
    if not offsets:
        return argument
    copy = ffi.new(ffi.typeof(argument), argument[0])
    for name, field in ffi.typeof(argument).item.fields:
        if field.type.cname == "Stack":
            kept.append(_shift_products(getattr(copy, name)))
    _shift_fields(copy, offsets)
    return copy


def _shift_products(stack):
    """Points a stack at a shifted copy of its products, and returns that."""
    products = ffi.new("LinearCall[]", list(stack.products[0 : stack.count]))
    for index in range(stack.count):
        _shift_fields(products + index, _pointer_offsets(ffi.typeof("LinearCall")))
    stack.products = products
    return products


def _shift_fields(pointer, offsets):
    for offset in offsets:
        field = ffi.cast("void **", ffi.cast("char *", pointer) + offset)
        field[0] = ffi.cast("void *", _shifted(field[0]))


def _pointer_offsets(ctype):
    """Returns where the pointers lie within a value of this type."""
    if ctype.kind == "pointer":
        return [0]
    parts = []
    if ctype.kind == "struct":
        parts = [(field.offset, field.type) for _, field in ctype.fields]
    elif ctype.kind == "array":
        parts = [(index * ffi.sizeof(ctype.item), ctype.item) for index in range(ctype.length)]
    return [start + offset for start, part in parts for offset in _pointer_offsets(part)]
