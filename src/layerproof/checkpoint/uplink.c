/* One thread's share of a load from files to a GPU. uplink.py says why this is C, and mirrors these structures. */

#include <errno.h>
#include <stdint.h>
#include <unistd.h>

/* The CUDA driver's functions, so that neither its headers nor its library are needed to build this. */
struct driver {
    int (*copy)(char *target, const char *source, size_t size, void *stream);
    int (*record)(void *event, void *stream);
    int (*wait)(void *event);
    int (*hold)(void *stream, void *event, unsigned flags);
};

struct span {
    int64_t descriptor, offset, length, place;
};

/* Shared by the threads. */
struct load {
    const struct span *spans; /* by rising place */
    int64_t count;
    char *target; /* on the GPU */
    void *vacated; /* an event, before which the target must not be written */
    int64_t claimed; /* bytes that some thread has taken on */
};

/* A thread's own. One buffer is read into while the other is copied from. */
struct lane {
    void *stream;
    char *buffers[2];
    void *copied[2]; /* for each buffer, an event that follows its last copy */
    int64_t size; /* of a buffer */
    int64_t turn;
};

static int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

/* False if it fails, with errno 0 at the end of the file. */
static int read_fully(int descriptor, char *buffer, int64_t length, int64_t offset) {
    while (length > 0) {
        errno = 0;
        ssize_t count = pread(descriptor, buffer, length, offset);
        if (count > 0)
            buffer += count, offset += count, length -= count;
        else if (errno != EINTR)
            return 0;
    }
    return 1;
}

/* Takes pieces of the load until none is left, and returns once their copies are queued.
 * Gives 0, or the driver's error, or the complement of the index of a span that could not be read. */
int64_t carry(const struct driver *driver, struct lane *lane, struct load *load) {
    const struct span *first = load->spans, *end = first + load->count;
    const int64_t total = end[-1].place + end[-1].length;
    int error = driver->hold(lane->stream, load->vacated, 0);
    while (!error) {
        const int64_t start = __atomic_fetch_add(&load->claimed, lane->size, __ATOMIC_RELAXED);
        const int64_t stop = min(start + lane->size, total), turn = lane->turn;
        char *buffer = lane->buffers[turn];
        if (start >= total || (error = driver->wait(lane->copied[turn])))
            break;
        while (first->place + first->length <= start)
            first++;
        for (const struct span *span = first; span < end && span->place < stop; span++) {
            const int64_t from = max(span->place, start), to = min(span->place + span->length, stop);
            if (!read_fully(span->descriptor, buffer + (from - start), to - from, span->offset + (from - span->place)))
                return ~(span - load->spans);
        }
        error = driver->copy(load->target + start, buffer, stop - start, lane->stream);
        if (!error)
            error = driver->record(lane->copied[turn], lane->stream);
        lane->turn = !turn;
    }
    return error;
}
