/* Writes an upload's tree stream below /workspace/target. It follows links, so run it only in a sandbox.
 * Every digest is zeros here, or no input would get past its first file. */
#include <setjmp.h>

#include "../../native/guest/tree_put.c" /* Its state is reset after each input. */

static jmp_buf failed;
static struct reader input;
struct buffer worker_output;

void sha256_start(struct sha256 *hash) { (void)hash; }
void sha256_add(struct sha256 *hash, const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) hash->size += ((const uint8_t *)data)[i];
}
void sha256_finish(struct sha256 *hash, uint8_t digest[SHA256_SIZE]) { (void)hash, memset(digest, 0, SHA256_SIZE); }
int no_atexit(void (*handler)(void)) { return (void)handler, 0; }

void worker_check(const struct reader *request) { (void)request; }
_Noreturn void worker_fail_at(const char *where) { worker_fail(SUBJECT_PATH, errno, where); }
_Noreturn void worker_fail(enum subject subject, int error, const char *detail) {
    longjmp(failed, 1 + (subject + error + strlen(detail) > 0));
}

const uint8_t *worker_receive(size_t *size) {
    if (input.left == 0) worker_fail(SUBJECT_REQUEST, EBADMSG, "");
    *size = MIN(*size, input.left);
    input.left -= *size;
    return (input.next += *size) - *size;
}

void worker_receive_exactly(void *data, size_t size) {
    if (size > input.left) worker_fail(SUBJECT_REQUEST, EBADMSG, "");
    if (size > 0) memcpy(data, worker_receive(&size), size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const uint8_t request[] = "\22\0\0\0/workspace/target";
    int first = dup(0);
    close(first);
    input = (struct reader){data, size, false};
    if (!setjmp(failed)) put_tree(&(struct reader){request, sizeof request, false});
    discard_temporary();
    temporary_dir = -1, open_folders = 0;
    for (int fd = first; fd < first + MAX_DEPTH + 8 && (close(fd) == 0 || fd < first + 4); fd++) {}
    buffer_free(&worker_output);
    remove_tree("/workspace/target", true);
    return 0;
}
