// Enough of CUDA to run the threads of debug mode's kernel one by one, last first.
#define __global__
#define __device__
struct Index { unsigned x; };
struct alignas(16) ulonglong2 { unsigned long long x, y; };
static Index blockDim, blockIdx, threadIdx;

static ulonglong2 make_ulonglong2(unsigned long long x, unsigned long long y) { return {x, y}; }
static void __threadfence_system() {}
static void atomicMin(unsigned long long* cell, unsigned long long value) {
    if (value < *cell) *cell = value;
}
static unsigned long long atomicCAS_system(unsigned long long* cell, unsigned long long expected,
                                           unsigned long long value) {
    return __sync_val_compare_and_swap(cell, expected, value);
}

#include KERNEL
static_assert(sizeof(Batch) == 8 + 32 * RANGES, "driver/scan_batches packs this many bytes");

extern "C" void launch(unsigned blocks, unsigned threads, const Batch** arguments) {
    blockDim.x = threads;
    for (blockIdx.x = blocks; blockIdx.x--;)
        for (threadIdx.x = threads; threadIdx.x--;) scan(*arguments[0]);
}
