#include "terminal.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <termios.h>

bool terminal_resize(int master, uint32_t size) {
    return ioctl(master, TIOCSWINSZ, &(struct winsize){.ws_row = (uint16_t)size, .ws_col = (uint16_t)(size >> 16)}) ==
           0;
}

bool terminal_open(uint32_t size, int *master, int *slave) {
    const int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
    char path[64];
    struct termios settings;
    if ((*master = open("/dev/ptmx", flags | O_NONBLOCK)) < 0 || unlockpt(*master) < 0 ||
        ptsname_r(*master, path, sizeof path) != 0 || (*slave = open(path, flags)) < 0 ||
        tcgetattr(*slave, &settings) < 0)
        return false;
    settings.c_iflag |= IUTF8;
    return tcsetattr(*slave, TCSANOW, &settings) == 0 && terminal_resize(*master, size);
}
