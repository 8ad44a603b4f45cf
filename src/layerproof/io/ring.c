/* From files to a GPU, by any number of threads. ring.py owns all the memory.
 *
 * A load passes through a ring of pinned slots. Threads fill a slot together, a piece each, and the last to finish
 * queues its copy and gives it back. Whoever takes it next waits for that copy. */

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <unistd.h>

/* The pieces alone would leave a disk idle, so it is asked for more: in steps, as the system cuts a request short. */
#define AHEAD (128 << 20)
#define STEP (2 << 20)

/* The CUDA driver's functions, so that neither its headers nor its library are needed to build this. */
struct driver {
    int (*bind)(void *context);
    int (*hold)(void *stream, void *event, unsigned flags);
    int (*copy)(char *target, const char *source, size_t size, void *stream);
    int (*record)(void *event, void *stream);
    int (*wait)(void *event);
};

struct slot {
    char *memory;
    void *copied;           /* an event that follows its last copy */
    _Atomic int64_t unread; /* bytes */
    struct slot *next;
};

struct ring {
    struct driver driver;
    void *context, *stream;
    int64_t slot_size, piece_size; /* the first is a multiple of the second */
    pthread_mutex_t lock;
    pthread_cond_t given;
    struct slot *first, *last; /* of those that were given back, oldest first */
    struct slot slots[];
};

struct span {
    int64_t descriptor, offset, length, place;
};

struct load {
    const struct span *spans;
    int64_t count, size;
    void *target_free; /* an event, before which the target must not be written */
    pthread_mutex_t claiming;
    int64_t claimed;           /* bytes that some thread has taken on */
    struct slot *slot;         /* where the last of those go */
    _Atomic int64_t requested; /* bytes that the disk has been asked for */
    _Atomic int64_t unsent;    /* bytes whose copy is not queued yet */
    _Atomic bool failed;
};

/* The first of each that one thread met. */
struct failure {
    int64_t driver_error;
    int64_t span, read_error; /* an index or -1; an errno, or 0 for the end of the file */
};

static int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

static void give(struct ring *ring, struct slot *slot) {
    pthread_mutex_lock(&ring->lock);
    slot->next = NULL;
    *(ring->first ? &ring->last->next : &ring->first) = slot;
    ring->last = slot;
    pthread_cond_signal(&ring->given);
    pthread_mutex_unlock(&ring->lock);
}

static struct slot *take(struct ring *ring) {
    pthread_mutex_lock(&ring->lock);
    while (!ring->first)
        pthread_cond_wait(&ring->given, &ring->lock);
    struct slot *slot = ring->first;
    ring->first = slot->next;
    pthread_mutex_unlock(&ring->lock);
    return slot;
}

/* What of a span has its place from start to stop. The length is not positive if nothing has. */
static struct span within(struct span span, int64_t start, int64_t stop) {
    const int64_t from = max(span.place, start), to = min(span.place + span.length, stop);
    return (struct span){span.descriptor, span.offset + from - span.place, to - from, from - start};
}

static void read_ahead(struct load *load, int64_t until) {
    while (load->requested < min(until, load->size)) {
        const int64_t stop = load->requested += STEP;
        for (int64_t i = 0; i < load->count; i++) {
            const struct span part = within(load->spans[i], stop - STEP, stop);
            if (part.length > 0)
                posix_fadvise(part.descriptor, part.offset, part.length, POSIX_FADV_WILLNEED);
        }
    }
}

static void read_piece(struct load *load, int64_t start, int64_t stop, char *memory, struct failure *failure) {
    for (int64_t i = 0; i < load->count; i++) {
        const struct span part = within(load->spans[i], start, stop);
        for (int64_t done = 0; done < part.length && !load->failed;) {
            char *rest = memory + part.place + done;
            const ssize_t count = pread(part.descriptor, rest, part.length - done, part.offset + done);
            if (count > 0)
                done += count;
            else if (count == 0 || errno != EINTR)
                failure->span = i, failure->read_error = count ? errno : 0, load->failed = true;
        }
    }
}

static void check(struct failure *failure, int driver_error) {
    if (!failure->driver_error)
        failure->driver_error = driver_error;
}

/* The slot for the piece at *start, or none once the whole load is claimed. */
static struct slot *claim(struct ring *ring, struct load *load, int64_t *start, struct failure *failure) {
    pthread_mutex_lock(&load->claiming);
    *start = load->claimed;
    load->claimed += ring->piece_size;
    if (*start == 0)
        check(failure, ring->driver.hold(ring->stream, load->target_free, 0));
    if (*start >= load->size) {
        load->slot = NULL;
    } else if (*start % ring->slot_size == 0) {
        load->slot = take(ring);
        load->slot->unread = min(ring->slot_size, load->size - *start);
        check(failure, ring->driver.wait(load->slot->copied));
    }
    struct slot *slot = load->slot;
    pthread_mutex_unlock(&load->claiming);
    return slot;
}

static void send(struct ring *ring, struct load *load, struct slot *slot, char *target, int64_t size,
                 struct failure *failure) {
    check(failure, ring->driver.copy(target, slot->memory, size, ring->stream));
    const bool is_last = (load->unsent -= size) == 0;
    check(failure, ring->driver.record(slot->copied, ring->stream));
    if (is_last) /* so the event follows every copy of the load */
        check(failure, ring->driver.wait(slot->copied));
    give(ring, slot);
}

/* Once every thread that was given the load has returned, it is at the target, unless one of them met a failure.
 * No failure ends the loop, or a slot would never be given back. */
struct failure run_load(struct ring *ring, struct load *load, char *target) {
    struct failure failure = {.driver_error = ring->driver.bind(ring->context), .span = -1};
    struct slot *slot;
    for (int64_t start; (slot = claim(ring, load, &start, &failure));) {
        const int64_t stop = min(start + ring->piece_size, load->size), place = start - start % ring->slot_size;
        read_ahead(load, stop + AHEAD);
        read_piece(load, start, stop, slot->memory + (start - place), &failure);
        if ((slot->unread -= stop - start) == 0)
            send(ring, load, slot, target + place, min(ring->slot_size, load->size - place), &failure);
    }
    return failure;
}

size_t ring_size(size_t slots) { return sizeof(struct ring) + slots * sizeof(struct slot); }
size_t load_size(void) { return sizeof(struct load); }

void open_ring(struct ring *ring, const struct driver *driver, void *context, void *stream, char *memory,
               void **events, int64_t slots, int64_t slot_size, int64_t piece_size) {
    *ring = (struct ring){*driver, context, stream, slot_size, piece_size, .first = NULL};
    pthread_mutex_init(&ring->lock, NULL);
    pthread_cond_init(&ring->given, NULL);
    for (int64_t i = 0; i < slots; i++) {
        ring->slots[i] = (struct slot){.memory = memory + i * slot_size, .copied = events[i]};
        give(ring, &ring->slots[i]);
    }
}

void open_load(struct load *load, const struct span *spans, int64_t count, void *target_free) {
    const int64_t size = spans[count - 1].place + spans[count - 1].length;
    *load = (struct load){spans, count, size, target_free, .unsent = size};
    pthread_mutex_init(&load->claiming, NULL);
}
