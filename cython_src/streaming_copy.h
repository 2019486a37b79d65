/* A copy that leaves nothing in the processor's caches, where the processor has one.
   An ordinary store first reads its line, and the link then has to fetch it from a core. */
#ifndef CUPY_POOLS_STREAMING_COPY_H
#define CUPY_POOLS_STREAMING_COPY_H

#include <stdint.h>
#include <string.h>

/* ThreadSanitizer does not see streaming stores. */
#if (defined(__x86_64__) || defined(_M_X64)) && !defined(__SANITIZE_THREAD__)

#include <emmintrin.h>

/* The processor reads ahead within a page, so several pages at a time keep more in flight. */
enum { LINE_BYTES = 64, PAGE_BYTES = 4096, ROUND_BYTES = 4 * PAGE_BYTES, READ_AHEAD = 256 };

/* All loads come first. On some processors, one that follows a streaming store to the same
   offset of another page is 20 times slower, and NumPy's arrays begin at such an offset. */
static __inline void stream_line(char *target, const char *source) {
    __m128i parts[LINE_BYTES / 16];
    _mm_prefetch((const char *)((uintptr_t)source + READ_AHEAD), _MM_HINT_T0);
    for (int i = 0; i < LINE_BYTES / 16; i++) parts[i] = _mm_loadu_si128((const __m128i *)source + i);
    for (int i = 0; i < LINE_BYTES / 16; i++) _mm_stream_si128((__m128i *)target + i, parts[i]);
}

static void streaming_copy(char *target, const char *source, size_t size) {
    size_t done = (0 - (uintptr_t)target) % LINE_BYTES;
    if (done > size) done = size;
    memcpy(target, source, done);
    for (; size - done >= ROUND_BYTES; done += ROUND_BYTES)
        for (size_t line = done; line < done + PAGE_BYTES; line += LINE_BYTES)
            for (size_t at = line; at < done + ROUND_BYTES; at += PAGE_BYTES)
                stream_line(target + at, source + at);
    for (; size - done >= LINE_BYTES; done += LINE_BYTES) stream_line(target + done, source + done);
    memcpy(target + done, source + done, size - done);
    _mm_sfence();
}

#else

#define streaming_copy(target, source, size) ((void)memcpy(target, source, size))

#endif

#endif
