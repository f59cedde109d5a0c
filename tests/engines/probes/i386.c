/* A 32-bit program that needs no C library. It exits with 42 if the call that its argument count chooses works. */
static int call(int number, int first, int second, int third) {
    int result;
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(number), "b"(first), "c"(second), "d"(third) : "memory");
    return result;
}

__attribute__((used)) static void run(int count) {
    enum { EXIT = 1, GETPID = 20, SOCKETCALL = 102, UNSHARE = 310, SOCKET = 359, NEW_USER = 0x10000000 };
    int tcp[] = {2, 1, 0};
    int result = count == 1   ? call(GETPID, 0, 0, 0)
                 : count == 2 ? call(SOCKET, 2, 1, 0)
                 : count == 3 ? call(SOCKETCALL, 1, (int)tcp, 0)
                              : call(UNSHARE, NEW_USER, 0, 0);
    call(EXIT, result < 0 ? 1 : 42, 0, 0);
}

__asm__(".globl _start\n_start: call run");
