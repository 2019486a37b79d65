/* Stands in for compute-sanitizer: prints each memory call of NVTX that it gets.
   It reads the arguments as words, so that it shares no declaration with the package. */
#include <assert.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef unsigned long long word;
#define HEAD(size) (0x0102ULL | (size) << 16)

static void *domain;

static void *create_domain(const char *name) {
    printf("domain %s\n", name);
    return domain = &domain;
}

static word register_heap(void *given, const word *heap) {
    const word *range = (const word *)heap[3];
    assert(given == domain && heap[0] == HEAD(48) && heap[1] == (1 | 1ULL << 32));
    assert(heap[2] == 16 && heap[4] == 0);
    printf("heap %llu %llu\n", range[1], range[0]);
    return range[1] + 1;
}

static void register_regions(void *given, const word *batch) {
    const word *range = (const word *)batch[4];
    assert(given == domain && batch[0] == (HEAD(48) | 1ULL << 32));
    assert(batch[2] == 1 && batch[3] == 16 && batch[5] == 0);
    printf("add %llu %llu %llu\n", range[1], range[0], batch[1] - 1);
}

static void unregister_regions(void *given, const word *batch) {
    assert(given == domain && batch[0] == (HEAD(32) | 1ULL << 32));
    assert(batch[1] == 1 && batch[2] == 8);
    printf("remove %llu\n", *(const word *)batch[3]);
}

int InitializeInjectionNvtx2(const word *(*export_table)(uint32_t)) {
    int (*function_table)(int, word ***, unsigned *) = (void *)export_table(1)[1];
    word **table;
    unsigned size;
    setvbuf(stdout, NULL, _IOLBF, 0);
    assert(export_table(1)[0] == 16 && (uint32_t)export_table(3)[1] == 3 && !export_table(2));
    assert(!function_table(7, &table, &size) && function_table(5, &table, &size));
    assert(size == 16 && !table[0] && table[15] && !table[16]);
    domain = NULL;
    if (getenv("TOOL_HAS_DOMAINS")) *table[12] = (word)create_domain;
    return 1;
}

int InitializeInjectionNvtxExtension(const word *module) {
    const word *segment = (const word *)module[2];
    word *slots = (word *)segment[2];
    assert(module[0] == (3 | 40 << 16 | 1ULL << 32 | 0x0102ULL << 48) && module[1] == 1);
    assert(segment[0] == 1 && segment[1] == 63);
    slots[0] = (word)register_heap;
    slots[3] = (word)register_regions;
    slots[5] = (word)unregister_regions;
    return 1;
}
