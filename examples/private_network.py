"""A network with only loopback, for a cluster on one machine.

TensorFlow's servers listen on every interface, whatever address they are given, and run what any
client sends. Only a network of their own keeps them on loopback.
"""

import ctypes
import socket
import struct
import sys

_CLONE_NEWUSER, _CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x10000000, 0x40000000, 0x8914, 1


def enter() -> bool:
    """Moves this process and its later children there. Returns False if the system forbids it.

    Call it before any thread starts, and so before importing TensorFlow.
    """
    # Without root, a network namespace must belong to a new user namespace.
    choices = (_CLONE_NEWNET, _CLONE_NEWUSER | _CLONE_NEWNET)
    if sys.platform != "linux" or all(ctypes.CDLL(None).unshare(flags) for flags in choices):
        return False
    import fcntl  # Windows has none.

    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return True
