/* The LV2 entry points. All signal processing is in the numba kernel, through native.py.
 * library.py defines the upper-case names that are not defined here. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The layout of LV2_Descriptor, which the LV2 standard fixes. Declaring it here makes lv2-dev unnecessary. */
typedef struct Descriptor {
    const char *uri;
    void *(*instantiate)(const struct Descriptor *, double, const char *, const void *);
    void (*connect_port)(void *, uint32_t, void *);
    void (*activate)(void *);
    void (*run)(void *, uint32_t);
    void (*deactivate)(void *);
    void (*cleanup)(void *);
    const void *(*extension_data)(const char *);
} Descriptor;

/* numba's calling convention: a result and an exception come first, and a nonzero return value means an exception. */
int configure_instance(int64_t *latency, void **exception, void *memory, double sample_rate, int64_t channel_count,
                       double hop_ms, double max_gain_db, double margin_db);
int run_instance(int64_t *result, void **exception, void *memory, int64_t weight_count, float **inputs,
                 float **outputs, int64_t sample_count, double strength, double max_strength);
extern const float guard_weights[WEIGHT_COUNT];

enum { CACHE_LINE_BYTES = 64 };

typedef struct {
    float *ports[FIRST_AUDIO_PORT + 2 * MAX_CHANNEL_COUNT]; /* The audio inputs precede the audio outputs. */
    int channel_count;
    int64_t latency;
    char *allocation;
    char *memory; /* NULL after a failure, and the output is then silent. */
} Instance;

/* A host may bypass a plug-in that it cannot instantiate, so a failure returns a silent instance where possible. */
static void *instantiate(const Descriptor *descriptor, double sample_rate, const char *bundle_path,
                         const void *features) {
    (void)bundle_path, (void)features;
    Instance *instance = calloc(1, sizeof *instance);
    if (!instance) return NULL;
    instance->channel_count = strcmp(descriptor->uri, MONO_URI) ? 2 : 1;
    instance->allocation = calloc(1, CACHE_LINE_BYTES + WEIGHTS_OFFSET + sizeof guard_weights);
    if (!instance->allocation) {
        fputs("streamguard: out of memory; the output is silent\n", stderr);
        return instance;
    }
    /* The weights are aligned, and copied so that `run` never waits for the disk to page them in. */
    char *memory = instance->allocation + -((uintptr_t)instance->allocation + WEIGHTS_OFFSET) % CACHE_LINE_BYTES;
    memcpy(memory + WEIGHTS_OFFSET, guard_weights, sizeof guard_weights);
    void *exception;
    int status = configure_instance(&instance->latency, &exception, memory, sample_rate, instance->channel_count,
                                    HOP_MS, MAX_GAIN_DB, MARGIN_DB);
    if (status || !instance->latency)
        fprintf(stderr, "streamguard: the sample rate %g Hz is unsupported; the output is silent\n", sample_rate);
    else
        instance->memory = memory;
    return instance;
}

static void connect_port(void *handle, uint32_t port, void *data) {
    Instance *instance = handle;
    if (port < sizeof instance->ports / sizeof *instance->ports) instance->ports[port] = data;
}

static void activate(void *handle) {
    Instance *instance = handle;
    if (instance->memory) memset(instance->memory + STATES_OFFSET, 0, WEIGHTS_OFFSET - STATES_OFFSET);
}

static void run(void *handle, uint32_t sample_count) {
    Instance *instance = handle;
    float **ports = instance->ports, **inputs = ports + FIRST_AUDIO_PORT, **outputs = inputs + instance->channel_count;
    if (ports[LATENCY_PORT]) *ports[LATENCY_PORT] = (float)instance->latency;

    int is_ready = instance->memory != NULL;
    for (int channel = 0; channel < instance->channel_count; channel++) is_ready &= inputs[channel] && outputs[channel];
    if (is_ready) {
        int64_t result;
        void *exception;
        double strength = ports[STRENGTH_PORT] ? *ports[STRENGTH_PORT] : 1;
        if (!run_instance(&result, &exception, instance->memory, WEIGHT_COUNT, inputs, outputs, sample_count, strength,
                          MAX_STRENGTH))
            return;
        instance->memory = NULL;
    }
    for (int channel = 0; channel < instance->channel_count; channel++)
        if (outputs[channel]) memset(outputs[channel], 0, sample_count * sizeof(float));
}

static void cleanup(void *handle) {
    Instance *instance = handle;
    free(instance->allocation);
    free(instance);
}

/* Some hosts call the optional functions without testing them for NULL. */
static void deactivate(void *handle) { (void)handle; }

static const void *extension_data(const char *uri) {
    (void)uri;
    return NULL;
}

__attribute__((visibility("default"))) const Descriptor *lv2_descriptor(uint32_t index) {
    static const Descriptor descriptors[] = {
        {MONO_URI, instantiate, connect_port, activate, run, deactivate, cleanup, extension_data},
        {STEREO_URI, instantiate, connect_port, activate, run, deactivate, cleanup, extension_data},
    };
    return index < sizeof descriptors / sizeof *descriptors ? &descriptors[index] : NULL;
}
