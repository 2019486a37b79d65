/* Stands in for the driver under ThreadSanitizer: each stream's copies run on a thread. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { QUEUE = 64, NOT_READY = 600 };

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct { void *target, *source; size_t size; } copies[QUEUE];
    size_t queued, done;
    unsigned delay;  /* in microseconds, before each copy */
} Stream;

typedef struct { Stream *stream; size_t position; } Event;

static void *run(void *argument) {
    Stream *stream = argument;
    for (size_t next = 0;; next++) {
        pthread_mutex_lock(&stream->lock);
        stream->done = next;
        pthread_cond_broadcast(&stream->changed);
        while (stream->queued == next) pthread_cond_wait(&stream->changed, &stream->lock);
        pthread_mutex_unlock(&stream->lock);
        usleep(stream->delay);
        size_t at = next % QUEUE;
        memcpy(stream->copies[at].target, stream->copies[at].source, stream->copies[at].size);
    }
    return NULL;
}

Stream *new_stream(unsigned delay) {
    Stream *stream = calloc(1, sizeof *stream);
    pthread_t thread;
    stream->delay = delay;
    pthread_mutex_init(&stream->lock, NULL);
    pthread_cond_init(&stream->changed, NULL);
    pthread_create(&thread, NULL, run, stream);
    pthread_detach(thread);
    return stream;
}

int copy(void *target, void *source, size_t size, Stream *stream) {
    pthread_mutex_lock(&stream->lock);
    if (stream->queued - stream->done == QUEUE) abort();
    size_t at = stream->queued++ % QUEUE;
    stream->copies[at].target = target;
    stream->copies[at].source = source;
    stream->copies[at].size = size;
    pthread_cond_broadcast(&stream->changed);
    return pthread_mutex_unlock(&stream->lock);
}

int create_event(Event **event, unsigned flags) { return !(*event = calloc(1, sizeof **event)); }

int record_event(Event *event, Stream *stream) {
    *event = (Event){stream, stream->queued};
    return 0;
}

static int reach(Stream *stream, size_t position, int waits) {
    pthread_mutex_lock(&stream->lock);
    while (waits && stream->done < position) pthread_cond_wait(&stream->changed, &stream->lock);
    int status = stream->done < position ? NOT_READY : 0;
    pthread_mutex_unlock(&stream->lock);
    return status;
}

int query_event(Event *event) { return reach(event->stream, event->position, 0); }
int await_event(Event *event) { return reach(event->stream, event->position, 1); }
int synchronize(Stream *stream) { return reach(stream, stream->queued, 1); }

int destroy_event(Event *event) {
    free(event);
    return 0;
}
