/* An LV2 host that counts calls to the allocator and to mutex locks. It uses the official header and no Python.
 * Usage: allocation_counter LIBRARY CHANNELS. Prints the counts in `instantiate` and `run`, and the output's energy. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <lv2/core/lv2.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_BLOCK_SIZE = 5000 };

static volatile long call_count;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);

void *malloc(size_t size) { return call_count++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return call_count++, __libc_calloc(count, size); }
void *realloc(void *pointer, size_t size) { return call_count++, __libc_realloc(pointer, size); }
void *aligned_alloc(size_t alignment, size_t size) { return call_count++, __libc_memalign(alignment, size); }
int posix_memalign(void **pointer, size_t alignment, size_t size) { return !(*pointer = aligned_alloc(alignment, size)); }
void free(void *pointer) { call_count++, __libc_free(pointer); }
int pthread_mutex_lock(pthread_mutex_t *mutex) { return call_count++, pthread_mutex_trylock(mutex); }

int main(int argument_count, char **arguments) {
    static float inputs[2][MAX_BLOCK_SIZE], outputs[2][MAX_BLOCK_SIZE], strength, latency;
    void *library = argument_count == 3 ? dlopen(arguments[1], RTLD_NOW) : NULL;
    if (!library) return 1;
    int channel_count = atoi(arguments[2]);
    const LV2_Descriptor *plugin = ((LV2_Descriptor_Function)dlsym(library, "lv2_descriptor"))(channel_count - 1);
    const LV2_Feature *features[] = {NULL};

    call_count = 0;
    LV2_Handle handle = plugin->instantiate(plugin, 48000, "", features);
    long instantiate_count = call_count, run_count = 0;
    plugin->connect_port(handle, 0, &strength);
    plugin->connect_port(handle, 1, &latency);
    for (int channel = 0; channel < channel_count; channel++) {
        plugin->connect_port(handle, 2 + channel, inputs[channel]);
        plugin->connect_port(handle, 2 + channel_count + channel, outputs[channel]);
    }
    plugin->activate(handle);
    double energy = 0;
    for (int block = 0; block < 60; block++) { /* About 3 s, which includes a clip of the network's state. */
        int block_size = block < 3 ? block : rand() % MAX_BLOCK_SIZE;
        for (int n = 0; n < 2 * block_size; n++) inputs[n % 2][n / 2] = 3.0f * rand() / RAND_MAX - 1.5f;
        strength = 1 + block % 5 / 10.0f;
        call_count = 0;
        plugin->run(handle, block_size);
        run_count += call_count;
        for (int n = 0; n < block_size; n++) energy += outputs[channel_count - 1][n] * outputs[channel_count - 1][n];
    }
    plugin->deactivate(handle);
    plugin->cleanup(handle);
    printf("%ld %ld %.0f\n", instantiate_count, run_count, energy);
    return 0;
}
