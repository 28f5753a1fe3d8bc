"""A Redis whose clock a test can set, by a small library that is loaded before libc."""

import os
import subprocess

from harness.servers import RedisServer

_SOURCE = """
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>

int gettimeofday(struct timeval *restrict time, void *restrict zone) {
    static volatile long *offset;
    if (!offset) offset = mmap(0, sizeof(long), PROT_READ, MAP_SHARED, open("offset", O_RDONLY), 0);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    time->tv_sec = now.tv_sec + *offset;
    time->tv_usec = now.tv_nsec / 1000;
    return 0;
}
"""


class SkewedRedis(RedisServer):
    def __init__(self, folder):
        super().__init__(folder)
        (folder / "offset").write_bytes(bytes(8))
        compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "clock.so"]
        subprocess.run(compiler, input=_SOURCE, text=True, check=True)

    def environment(self):
        return os.environ | {"LD_PRELOAD": str(self.folder / "clock.so")}

    def set_offset(self, seconds):
        with (self.folder / "offset").open("r+b") as file:
            file.write(seconds.to_bytes(8, "little", signed=True))
