"""AMX for a CPU that lacks it. Each tile instruction in the real machine code traps, and is done here as Intel's
manual defines it."""

import contextlib
import ctypes
import os
import signal
import threading
import traceback

import numpy as np
from numpy.lib.stride_tricks import as_strided

#: Where Linux keeps the registers in a signal's context, and their places there in the order of their encodings.
_REGISTERS_AT, _PLACES, _RIP = 40, (13, 14, 12, 11, 15, 10, 9, 8, 0, 1, 2, 3, 4, 5, 6, 7), 16
_SA_SIGINFO = 4
_NO_PREFIX, _66, _F3, _F2 = range(4)
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def _memory(address, rows, nbytes, pitch):
    first = np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), np.uint8)
    return as_strided(first, (rows, nbytes), (pitch, 1))


def _flushed(x):
    return np.where(np.abs(x) < 2.0**-126, np.copysign(0, x), x).astype(np.float32)


def _configure(table):
    """The tiles, as zeroed bytes in their shapes."""
    assert table[0] == 1 and not any(table[1:16] + table[32:48] + table[56:]), "bad palette or reserved bytes"
    shapes = list(zip(table[48:56], np.frombuffer(table[16:32], "<u2").tolist()))
    assert all(rows <= 16 and nbytes <= 64 and bool(rows) == bool(nbytes) for rows, nbytes in shapes)
    return [np.zeros(shape, np.uint8) for shape in shapes]


def _multiply_add(total, a, b, is_float):
    assert total is not a and total is not b and a is not b
    assert (len(total), a.shape[1], total.shape[1]) == (len(a), 4 * len(b), b.shape[1]) and total.size
    if not is_float:
        words = b.view(np.int8).reshape(len(b), -1, 4).astype(np.int32)
        total.view(np.int32)[:] += np.einsum("mki,kni->mn", a.reshape(len(a), -1, 4).astype(np.int32), words)
        return
    x, y = (
        _flushed((tile.view(np.uint16).astype(np.uint32) << 16).view(np.float32)).reshape(len(tile), -1, 2)
        for tile in (a, b)
    )
    # The even and the odd halves of the words are summed apart. Their products are exact in float64.
    halves, sums = np.zeros((len(a), y.shape[1], 2), np.float32), total.view(np.float32)
    for k in range(len(b)):
        halves = _flushed(halves + x[:, k, None].astype(np.float64) * y[k])
    sums[:] = _flushed(_flushed(sums) + _flushed(halves[..., 0] + halves[..., 1]))


class Emulator:
    def __init__(self):
        #: By thread, while they are configured.
        self.tiles = {}

    def trap(self, _signal, _info, context):
        try:
            registers = (ctypes.c_int64 * (_RIP + 1)).from_address(context + _REGISTERS_AT)
            with np.errstate(all="ignore"):
                registers[_RIP] += self._execute(registers)
        except BaseException:  # To return would be to trap again, for ever.
            traceback.print_exc()
            os.abort()

    def _execute(self, registers):
        """Returns the instruction's length."""
        code, thread = ctypes.string_at(registers[_RIP], 10), threading.get_ident()
        escape, extensions, operand, opcode, modrm = code[:5]
        assert (escape, extensions & 31, operand & 0x84) == (0xC4, 2, 0), code.hex()
        kind, mode, reg, rm = (opcode, operand & 3), modrm >> 6, modrm >> 3 & 7, modrm & 7
        if mode == 3:
            tiles = self.tiles[thread]
            if kind == (0x49, _NO_PREFIX):
                del self.tiles[thread]
            elif kind == (0x49, _F2):
                tiles[reg][:] = 0
            else:
                is_float = {(0x5C, _F3): True, (0x5E, _66): False}[kind]
                _multiply_add(tiles[reg], tiles[rm], tiles[~operand >> 3 & 15], is_float)
            return 5

        scale, index, base = (code[5] >> 6, code[5] >> 3 & 7, code[5] & 7) if rm == 4 else (0, 4, rm)
        index, start = index | ~extensions >> 3 & 8, 5 + (rm == 4)
        if mode == 0 and base == 5:
            length = start + 4
            address = 0 if rm == 4 else registers[_RIP] + length
        else:
            length, address = start + (0, 1, 4)[mode], registers[_PLACES[base | ~extensions >> 2 & 8]]
        address += int.from_bytes(code[start:length], "little", signed=True)
        pitch = 0 if index == 4 else registers[_PLACES[index]] << scale
        if kind == (0x49, _NO_PREFIX):
            self.tiles[thread] = _configure(ctypes.string_at(address + pitch, 64))
            return length
        tile = self.tiles[thread][reg]
        assert opcode == 0x4B and rm == 4 and tile.size, code.hex()
        if kind[1] == _F3:
            _memory(address, *tile.shape, pitch)[:] = tile
        else:
            tile[:] = _memory(address, *tile.shape, pitch)
        return length


@contextlib.contextmanager
def emulated():
    emulator, libc, before = Emulator(), ctypes.CDLL(None), _Action()
    action = _Action(handler=_Handler(emulator.trap), flags=_SA_SIGINFO)
    assert libc.sigaction(signal.SIGILL, ctypes.byref(action), ctypes.byref(before)) == 0
    try:
        yield
    finally:
        libc.sigaction(signal.SIGILL, ctypes.byref(before), None)
    assert not emulator.tiles, "a thread's tiles were not released"
