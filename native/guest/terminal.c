#include "terminal.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <termios.h>

bool terminal_resize(int master, uint32_t size) {
    struct winsize window = {.ws_row = (uint16_t)size, .ws_col = (uint16_t)(size >> 16)};
    return ioctl(master, TIOCSWINSZ, &window) == 0;
}

bool terminal_open(uint32_t size, int *master, int *slave) {
    const int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
    char path[64];
    struct termios settings;
    *master = open("/dev/ptmx", flags | O_NONBLOCK);
    if (*master < 0 || unlockpt(*master) < 0 || ptsname_r(*master, path, sizeof path) != 0) return false;
    *slave = open(path, flags);
    if (*slave < 0 || tcgetattr(*slave, &settings) < 0) return false;
    settings.c_iflag |= IUTF8;
    return tcsetattr(*slave, TCSANOW, &settings) == 0 && terminal_resize(*master, size);
}
