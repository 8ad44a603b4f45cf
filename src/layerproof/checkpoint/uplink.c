/* One thread's share of a load from files to a GPU. uplink.py says why this is C, and mirrors these structures. */

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <unistd.h>

/* A disk is asked for this much beyond the piece in hand. The pieces alone are too small to keep it busy. */
#define AHEAD (64 << 20)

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
    _Atomic int64_t claimed, announced; /* bytes that some thread has taken on: to read, to ask the disk for */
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

/* What of a span has its place from start to stop. The length is not positive if nothing has. */
static struct span within(struct span span, int64_t start, int64_t stop) {
    const int64_t from = max(span.place, start), to = min(span.place + span.length, stop);
    return (struct span){span.descriptor, span.offset + from - span.place, to - from, from - start};
}

/* False if it fails, with errno 0 at the end of the file. */
static int read_into(char *buffer, struct span span) {
    while (span.length > 0) {
        errno = 0;
        const ssize_t count = pread(span.descriptor, buffer + span.place, span.length, span.offset);
        if (count > 0)
            span = (struct span){span.descriptor, span.offset + count, span.length - count, span.place + count};
        else if (errno != EINTR)
            return 0;
    }
    return 1;
}

/* In steps, since the system heeds only so much of one request. */
static void announce(struct load *load, int64_t until, int64_t step) {
    while (load->announced < until) {
        const int64_t start = (load->announced += step) - step;
        for (int64_t i = 0; i < load->count; i++) {
            const struct span part = within(load->spans[i], start, start + step);
            if (part.length > 0)
                posix_fadvise(part.descriptor, part.offset, part.length, POSIX_FADV_WILLNEED);
        }
    }
}

/* Takes pieces of the load until none is left, and returns once their copies are queued.
 * Gives 0, or the driver's error, or the complement of the index of a span that could not be read. */
int64_t carry(const struct driver *driver, struct lane *lane, struct load *load) {
    const struct span last = load->spans[load->count - 1];
    const int64_t total = last.place + last.length;
    int error = driver->hold(lane->stream, load->vacated, 0);
    while (!error) {
        const int64_t start = (load->claimed += lane->size) - lane->size, stop = min(start + lane->size, total);
        char *buffer = lane->buffers[lane->turn];
        void *copied = lane->copied[lane->turn];
        if (start >= total || (error = driver->wait(copied)))
            break;
        announce(load, min(stop + AHEAD, total), lane->size);
        for (int64_t i = 0; i < load->count; i++)
            if (!read_into(buffer, within(load->spans[i], start, stop)))
                return ~i;
        error = driver->copy(load->target + start, buffer, stop - start, lane->stream);
        if (!error)
            error = driver->record(copied, lane->stream);
        lane->turn = !lane->turn;
    }
    return error;
}
