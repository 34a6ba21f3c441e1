/* Counts the bytes that are held through posix_memalign, which is how torch allocates every CPU tensor. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

extern void *__libc_memalign(size_t, size_t), __libc_free(void *), *__libc_malloc(size_t);

enum { BUCKETS = 1 << 16 };
struct block { void *address; size_t size; struct block *next; };
static struct block *blocks[BUCKETS];
static atomic_flag busy = ATOMIC_FLAG_INIT;
size_t meter_live, meter_peak;

static struct block **bucket(void *address) { return &blocks[((uintptr_t)address * 0x9E3779B97F4A7C15u) >> 48]; }

int posix_memalign(void **result, size_t alignment, size_t size) {
    struct block *block = __libc_malloc(sizeof *block);
    if (!block || !(*result = __libc_memalign(alignment, size))) {
        __libc_free(block);
        return ENOMEM;
    }
    while (atomic_flag_test_and_set(&busy)) {}
    *block = (struct block){*result, size, *bucket(*result)};
    *bucket(*result) = block;
    if ((meter_live += size) > meter_peak) meter_peak = meter_live;
    atomic_flag_clear(&busy);
    return 0;
}

void free(void *address) {
    struct block *found = NULL;
    if (*bucket(address)) {
        while (atomic_flag_test_and_set(&busy)) {}
        struct block **link = bucket(address);
        while (*link && (*link)->address != address) link = &(*link)->next;
        if ((found = *link)) {
            *link = found->next;
            meter_live -= found->size;
        }
        atomic_flag_clear(&busy);
    }
    __libc_free(found);
    __libc_free(address);
}
