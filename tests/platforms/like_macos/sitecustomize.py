"""With this folder on PYTHONPATH, Linux behaves as macOS does, as far as that can be imposed.

stoker gets its module for macOS, so it has no /proc and no memory files. Sockets hold 8 kB, ignore
MSG_DONTWAIT in a send, and refuse descriptors with EMSGSIZE when full. The descriptor limit is 256.
"""

import errno
import importlib.util
import mmap
import os
import resource
import socket
import sys

resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
for module, names in (
    (os, "memfd_create pidfd_open sched_getaffinity sched_setscheduler"),
    (mmap, "MADV_REMOVE MAP_POPULATE"),
    (socket, "MSG_CMSG_CLOEXEC MSG_NOSIGNAL"),
):
    for name in names.split():
        vars(module).pop(name, None)

stock_pair, stock = socket.socketpair, socket.socket.__base__


def small_pair(*arguments):
    pair = stock_pair(*arguments)
    for end in pair:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # Linux doubles it
    return pair


def send(self, data, flags=0):
    return stock.send(self, data, flags & ~socket.MSG_DONTWAIT)


def sendmsg(self, parts, rights=(), flags=0):
    try:
        return stock.sendmsg(self, parts, rights, flags & ~socket.MSG_DONTWAIT)
    except BlockingIOError:
        raise OSError(errno.EMSGSIZE, os.strerror(errno.EMSGSIZE)) from None


socket.socketpair, socket.socket.send, socket.socket.sendmsg = small_pair, send, sendmsg


class MacOS:
    def find_spec(self, name, _path, _target=None):
        if name == "stoker.system.linux":
            return importlib.util.spec_from_loader(name, self)
        return None

    def create_module(self, _spec):
        module = importlib.import_module("stoker.system.macos")
        # These two make calls that only a Mac answers.
        module.path_of, module.is_mapped_file = "/proc/self/fd/{}".format, lambda _address: False
        return module

    def exec_module(self, _module):
        pass


sys.meta_path.insert(0, MacOS())
